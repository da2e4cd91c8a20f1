/** The text of keeper.py. The build writes this module, so that a bundler takes the keeper along. */
export const KEEPER_SOURCE: string;
