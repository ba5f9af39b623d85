// The programs of src/, on Node: `node node.js TASK ARGUMENT`.

const fs = require('node:fs');
const http = require('node:http');

const [task, directory] = process.argv.slice(2);
const [WIDTH, READS_EACH, TIMERS] = [64, 2000, 1_000_000];

function timed(total, work) {
  let done = 0;
  console.log('ready');
  process.stdin.on('data', () => work(() => ++done === total && console.log(String(done))));
}

if (task === 'read') {
  timed(WIDTH * READS_EACH, (noteOne) => {
    const again = (path, left) => fs.readFile(path, (error, bytes) => {
      if (error || bytes.length !== 1024) throw error ?? new Error('a short read');
      noteOne();
      if (left > 1) again(path, left - 1);
    });
    for (let file = 0; file < WIDTH; file++) again(`${directory}/${file}`, READS_EACH);
  });
} else if (task === 'timers') {
  timed(TIMERS, (noteOne) => {
    for (let timer = 0; timer < TIMERS; timer++) setTimeout(noteOne, 1 + (timer * 37) % 100);
  });
} else {
  const server = http.createServer((request, response) => {
    response.setHeader('Content-Type', 'text/plain');
    response.end('Hello, world\n');
  });
  server.listen(0, '127.0.0.1', () => console.log(`127.0.0.1:${server.address().port}`));
}
