/** Escapes whatever could end a line, steer a terminal or reorder text. Peers choose some of our words. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu, (character) => {
    const hex = character.charCodeAt(0).toString(16);
    return hex.length > 2 ? `\\u${hex.padStart(4, '0')}` : `\\x${hex.padStart(2, '0')}`;
  });
}

/** As `printable`, for text that a person is to read: it keeps its lines and tabs. */
export function printableLines(text: string): string {
  return text.replace(/\r+\n?/g, '\n').replace(/[^\n\t]+/g, printable);
}

export function clip(text: string, length = 200): string {
  return text.length > length ? `${text.slice(0, length)}...` : text;
}

export function formatMs(ms: number): string {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${Number((ms / 1000).toFixed(1))} s`;
}
