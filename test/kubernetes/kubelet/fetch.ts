// Fetches the programs of pod.kubelet.ts, whose own network leads nowhere.
import '../../fixtures/kubernetes/real-node.js';
import { startSshd } from '../../fixtures/sshd.js';

await (await startSshd({ flavour: 'openssh' })).stop();
