// The commands are written for the default address, which PORT and HOST can change.
for (const command of document.querySelectorAll('dt')) {
  command.textContent = command.textContent.replace('http://127.0.0.1:3000', location.origin);
}
