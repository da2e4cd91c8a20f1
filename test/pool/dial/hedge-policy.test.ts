import t from 'tap';
import { afterRefusal, wantsAnother } from '../../../dist/pool/dial/hedge-policy.js';

const pending = { open: 'live', failure: 'none', knownSick: false };
const silent = { ...pending, open: 'silent' };
const stalled = { ...pending, failure: 'stalled' };
const refused = { ...pending, open: 'none', failure: 'refused' };

t.test('a dial wants another tunnel unless a live host may still answer it', async (t) => {
  const cases = [[], [silent], [stalled, refused], [pending], [refused, silent, pending]];
  t.strictSame(cases.map(wantsAnother), [true, true, true, false, false]);
});

const TABLE = {
  'no other host': [{}, 'give-up'],
  'the others are down': [{ untried: ['down', 'hopeless'] }, 'give-up'],
  'another is only full': [{ untried: ['busy'], graceOver: true }, 'wait-briefly'],
  'another is starting': [{ untried: ['soon'] }, 'wait-briefly'],
  'and has had its time': [{ untried: ['soon'], graceOver: true }, 'give-up'],
  'its other open is on a silent tunnel': [{ tries: [silent, refused] }, 'wait-briefly'],
  'a host sits on it': [{ tries: [stalled, refused] }, 'wait'],
  'one that answers no open': [{ tries: [{ ...stalled, unresponsive: true }, refused] }, 'give-up'],
  'which may be all there is': [
    { tries: [{ ...stalled, unresponsive: true }, refused], targetDown: false },
    'wait',
  ],
  'a full host opens a tunnel': [{ tries: [{ ...refused, makingRoom: true }] }, 'wait'],
  'the refusal is from a sick host': [
    { tries: [{ ...refused, knownSick: true }], untried: ['down'] },
    'wait-briefly',
  ],
};

t.test('after a refusal', async (t) => {
  for (const [name, [facts, expected]] of Object.entries(TABLE))
    t.equal(afterRefusal({ tries: [refused], untried: [], targetDown: true, ...facts }), expected, name);
});
