import { KeyReading } from '../../../dist/trust/keys/work/key-reading.js';

/** The key's public line, or what is wrong with it. */
export async function readKey(input: string | Buffer, passphrase?: string): Promise<string> {
  const outcome = await new KeyReading(input, passphrase).finish(undefined);
  return outcome instanceof Error
    ? outcome.message
    : `${outcome.type} ${outcome.publicBlob.toString('base64')}`;
}
