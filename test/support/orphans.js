const { spawn } = require('node:child_process');

/**
 * Runs a command when this process ends, however it ends: a shell waits on a pipe that only we hold open.
 * Gives a function that calls it off.
 */
function afterExit(...command) {
  const shell = spawn('sh', ['-c', 'read -r _ || "$@"', 'sh', ...command], {
    stdio: ['pipe', 'ignore', 'ignore'],
    detached: true,
  });
  shell.unref();
  shell.stdin.unref();
  return () => void shell.kill('SIGKILL');
}

/** Ties a child's life to ours, and gives the signals that faults are made of. */
function supervise(child) {
  const callOff = child.pid ? afterExit('kill', '-9', String(child.pid)) : () => {};
  const exited = new Promise((resolve) => {
    child.once('exit', (code, signal) => resolve(code ?? signal));
    child.once('error', resolve);
  }).finally(callOff);
  return {
    exited,
    pause: () => void child.kill('SIGSTOP'),
    resume: () => void child.kill('SIGCONT'),
    async kill(signal = 'SIGKILL') {
      if (child.pid) child.kill(signal);
      return exited;
    },
  };
}

module.exports = { afterExit, supervise };
