import t from 'tap';
import { TunnelError } from 'tunnelpool';
import { OutlierDetection } from '../../../dist/pool/dial/outlier-detection.js';

const hostOf = (name) => ({ name, label: name, address: name, report() {} });
const [sick, good] = [hostOf('sick'), hostOf('good')];
const refusal = new TunnelError('target-prohibited', 'no');
const db = { host: 'db', port: 5432 };

t.test('a penalty doubles up to five minutes, counts a burst once, and ends with a success', async (t) => {
  let now = 1;
  t.capture(performance, 'now', () => now);
  const outliers = new OutlierDetection();
  const penalty = () => {
    for (let dials = 0; dials < 3; dials++) outliers.reached(db, good, [[sick, refusal]]);
    let seconds = 0;
    for (; outliers.stateOf({ ...db, host: 'DB.' }, sick) === 'ejected'; now += 1000) seconds++;
    return seconds;
  };
  t.strictSame(Array.from({ length: 8 }, penalty), [5, 10, 20, 40, 80, 160, 300, 300]);
  outliers.reached(db, sick, []);
  t.equal(penalty(), 5);
});

t.test('it remembers the latest 1,024 targets', async (t) => {
  t.capture(performance, 'now', () => 1);
  const outliers = new OutlierDetection();
  const targets = Array.from({ length: 3000 }, (_, port) => ({ host: 'db', port }));
  for (const target of targets) outliers.reached(target, good, [[sick, refusal]]);
  t.strictSame(
    targets.filter((target) => outliers.stateOf(target, sick) !== 'clean'),
    targets.slice(-1024),
  );
});
