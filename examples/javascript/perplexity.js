// The perplexity of a text, in Node.js.    node perplexity.js FOLDER TEXT
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { load } from "./scorer.js";

try {
  const [folder, text, ...rest] = process.argv.slice(2);
  if (text === undefined || rest.length) throw new Error('Usage: node perplexity.js FOLDER "TEXT"');
  const { score } = await load((name) => readFile(join(folder, name)));
  const { ids, loss, perplexity } = await score(text);
  console.log(`perplexity ${perplexity.toFixed(2)}\nloss ${loss.toFixed(5)}\ntokens ${ids.length - 1}`);
} catch (error) {
  console.error(error.message ?? error);
  process.exitCode = 1;
}
