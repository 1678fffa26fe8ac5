// Bundles the application in the working folder, with all of its dependencies, into one minified file.
const { resolve } = require('node:path');
const webpack = require('webpack');

// Nest's own optional packages. What nestjs-locked imports has to resolve without such help.
const skipNestOptionals = new webpack.IgnorePlugin({
  resourceRegExp: /^(@nestjs\/(microservices|websockets)|class-validator|class-transformer)/,
  contextRegExp: /@nestjs/,
});

const config = {
  mode: 'production',
  target: 'node',
  entry: resolve('main.js'),
  output: { filename: 'bundle.cjs' },
  plugins: [skipNestOptionals],
};

webpack(config, (error, stats) => {
  if (error) throw error;
  if (stats.hasErrors()) throw new Error(stats.toString('errors-only'));
});
