import t from 'tap';
import { TunnelError } from 'tunnelpool';

t.test('an error message cannot break its line or steer a terminal', async (t) => {
  const error = new TunnelError('protocol', 'a\r\nb\x1b[2J\u009b\u2028\u202e é');
  t.equal(error.message, 'a\\x0d\\x0ab\\x1b[2J\\x9b\\u2028\\u202e é');
});
