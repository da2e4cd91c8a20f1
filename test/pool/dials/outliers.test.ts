import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { Outliers } from '../../../dist/pool/dials/outliers.js';

const hostOf = (name) => ({ name, state: 'ready', settings: { name, label: name, address: name } });
const [sick, good] = [hostOf('sick'), hostOf('good')];
const failed = new Map([[sick, new TunnelError('target-prohibited', 'no')]]);
const db = { host: 'db', port: 5432 };

t.test('a penalty doubles up to five minutes, counts a burst once, and ends with a success', async (t) => {
  let now = 1;
  t.capture(performance, 'now', () => now);
  const outliers = new Outliers();
  const penalty = () => {
    for (let dials = 0; dials < 3; dials++) outliers.reached(db, good, failed);
    let seconds = 0;
    for (; outliers.standingOf({ ...db, host: 'DB.' }, sick) === 'penalized'; now += 1000) seconds++;
    return seconds;
  };
  t.strictSame(Array.from({ length: 8 }, penalty), [5, 10, 20, 40, 80, 160, 300, 300]);
  outliers.reached(db, sick, new Map());
  t.equal(penalty(), 5);
});

t.test('it remembers the latest 1,024 targets', async (t) => {
  t.capture(performance, 'now', () => 1);
  const outliers = new Outliers();
  const targets = Array.from({ length: 3000 }, (_, port) => ({ host: 'db', port }));
  for (const target of targets) outliers.reached(target, good, failed);
  t.strictSame(
    targets.filter((target) => outliers.standingOf(target, sick) !== 'clean'),
    targets.slice(-1024),
  );
});
