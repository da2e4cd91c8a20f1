// Modules inside ssh2 that its types do not cover.

declare module 'ssh2/lib/protocol/constants.js' {
  const constants: Record<
    `${'DEFAULT' | 'SUPPORTED'}_${'KEX' | 'CIPHER' | 'SERVER_HOST_KEY' | 'MAC'}`,
    string[]
  >;
  export default constants;
}

declare module 'ssh2/lib/protocol/kex.js' {
  const kex: { KexInit: new (lists: object) => object };
  export default kex;
}

declare module 'ssh2/lib/protocol/utils.js' {
  const utils: { sendPacket(protocol: object, packet: Buffer): boolean };
  export default utils;
}
