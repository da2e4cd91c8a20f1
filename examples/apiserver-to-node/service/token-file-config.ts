import { readFileSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import { KubeConfig, loadYaml, type User } from '@kubernetes/client-node';

interface Written {
  users?: { name: string; user?: { tokenFile?: string; 'token-file'?: string } }[];
}

function readToken(path: string): string {
  const token = readFileSync(path, 'utf8').trim();
  if (token === '') throw new Error(`the token file ${path} is empty`);
  return token;
}

/** The client ignores kubectl's `tokenFile`, and reads its own `token-file` only once. Tokens in files rotate. */
export class TokenFileConfig extends KubeConfig {
  #rotating: { path: string; token: string } | undefined;

  override loadFromFile(file: string): void {
    const written = loadYaml<Written>(readFileSync(file, 'utf8'));
    const paths = new Map<string | undefined, string>();
    for (const { name, user } of written.users ?? []) {
      // A relative path counts from where its own reader would look.
      if (user?.tokenFile) paths.set(name, resolve(dirname(file), user.tokenFile));
      else if (user?.['token-file']) paths.set(name, resolve(user['token-file']));
      delete user?.['token-file'];
    }
    this.loadFromString(JSON.stringify(written));
    this.makePathsAbsolute(dirname(file));
    const current = super.getCurrentUser();
    const path = paths.get(current?.name);
    // A wrong path should stop the start, not fail every request. As with kubectl, a `token` can stand in for it.
    this.#rotating = path === undefined ? undefined : { path, token: current?.token || readToken(path) };
  }

  /** The client asks for each request. */
  override getCurrentUser(): User | null {
    const [user, rotating] = [super.getCurrentUser(), this.#rotating];
    if (!user || !rotating) return user;
    try {
      rotating.token = readToken(rotating.path);
    } catch {
      // The file is being replaced. As with kubectl, the last token serves until the apiserver refuses it.
    }
    return { ...user, token: rotating.token };
  }
}
