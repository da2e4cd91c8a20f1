// What a client does for one sample. Each workload gives its figures by name.
import { dialAndRequest, exchange, request } from '../../rig/requests.js';
import { MIB } from '../../rig/usage.js';
import { idleReaders, slowUploads, socketMemory, tunnelMemory } from './memory.js';
import { callers, callersBeside, dialsBeside, firstByte, latency, rate } from './requests.js';
import type { Workload } from './sample.js';
import { alone, downloads, files, oneFile, uploads } from './transfers.js';

export type { Figures } from './sample.js';

const ECHO_AND_CLOSE = request('echoAndClose');

export const WORKLOADS = {
  firstByte,
  serial: rate(1, ({ dial }) => dialAndRequest(dial)),
  parallel: rate(64, ({ dial }) => dialAndRequest(dial)),
  eof: rate(1, async ({ dial }) => {
    const socket = await dial();
    await exchange(socket, ECHO_AND_CLOSE, 'eof');
    socket.destroy();
  }),
  download: alone(downloads(1)),
  downloads: alone(downloads(8)),
  upload: alone(uploads(1)),
  uploads: alone(uploads(8)),
  largeFiles: alone(files(8, 32 * MIB)),
  smallFiles: alone(files(8, MIB)),
  besideDownload: dialsBeside(downloads(1)),
  besideUpload: dialsBeside(uploads(1)),
  callers,
  callersBesideDownload: callersBeside(downloads(1)),
  oneFile: oneFile(64 * MIB),
  latency,
  socketMemory,
  tunnelMemory,
  idleReaders,
  slowUploads,
} satisfies Record<string, Workload>;
