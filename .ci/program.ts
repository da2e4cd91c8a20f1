// Prints the path of a program from conda-forge, which it fetches if need be: program.ts node nodejs=22
import { condaForge } from '../test/fixtures/programs.js';

const [name = '', ...packages] = process.argv.slice(2);
console.log((await condaForge(...packages)).bin(name));
