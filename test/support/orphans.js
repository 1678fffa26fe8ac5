const { spawn } = require('node:child_process');

const commands = new Set();
let shell;

/** One shell for all, since a fork stalls this process. It keeps the last line, and runs that when its pipe closes. */
function tellShell() {
  if (!shell) {
    shell = spawn('sh', ['-c', 'while read -r line; do last=$line; done; eval "$last"'], {
      stdio: ['pipe', 'ignore', 'ignore'],
      detached: true,
    });
    shell.unref();
    shell.stdin.unref();
  }
  const quote = (word) => `'${String(word).replaceAll("'", "'\\''")}'`;
  const latestFirst = [...commands].reverse().map((words) => words.map(quote).join(' '));
  shell.stdin.write(`${latestFirst.join('; ')}\n`);
  if (commands.size > 0) return;
  shell.stdin.end();
  shell = undefined;
}

/** Runs a command when this process ends, however it ends. Gives a function that calls it off. */
function afterExit(...command) {
  if (command.join('').includes('\n')) throw new Error('A command for afterExit must fit on one line');
  commands.add(command);
  tellShell();
  return () => void (commands.delete(command) && tellShell());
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
