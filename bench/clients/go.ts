// Go's x/crypto/ssh, in a small forwarder of ours.
import { freePort, LOOPBACK } from '../rig/sockets.js';
import { hostOf } from './client.js';
import type { Open } from './client.js';
import { FORWARD_HOST, startForwarder } from './forwarder.js';

export const openGo: Open = async (route) => {
  if (!route.goForwarder) throw new Error('the Go forwarder was not built');
  const port = await freePort(FORWARD_HOST);
  const flags = {
    host: `${hostOf(route)}:${route.port}`,
    user: route.username,
    key: route.keyFile,
    'host-key': route.hostKey,
    listen: `${FORWARD_HOST}:${port}`,
    target: `${LOOPBACK}:${route.targetPort}`,
    nagle: route.nagle ?? false,
  };
  const args = Object.entries(flags).map(([name, value]) => `-${name}=${value}`);
  return startForwarder({ program: route.goForwarder, args, port });
};
