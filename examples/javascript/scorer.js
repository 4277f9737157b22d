// From text to losses with an exported folder. Node.js and the page in ../browser both use this file.
import { Tokenizer } from "@huggingface/tokenizers";
import { InferenceSession, Tensor } from "onnxruntime-web";

const row = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);

/** `read(name)` gives the bytes of one of the folder's files, as a Uint8Array. */
export async function load(read) {
  const json = async (name) => JSON.parse(new TextDecoder().decode(await read(name)));
  const { model, options, files } = await json("onnxloss.json");
  if ((model.task ?? "causal") !== "causal") throw new Error("This example takes only causal models.");
  if (options.shift === false || options.with_past || options.position_ids || options.int32) {
    throw new Error("Export this model without --no-shift, --with-past, --position-ids and --int32.");
  }
  if (files.includes("tokenizer_config.json") && (await json("tokenizer_config.json")).split_special_tokens) {
    throw new Error("This tokenizer has split_special_tokens, which @huggingface/tokenizers lacks.");
  }

  const tokenizer = new Tokenizer(await json("tokenizer.json"), { clean_up_tokenization_spaces: false });
  const path = "model.onnx.data";
  const externalData = files.includes(path) ? [{ path, data: await read(path) }] : [];
  const session = await InferenceSession.create(await read("model.onnx"), { externalData });

  /** `losses[i]` is the loss of `ids[i]`. The first token is not scored, and has 0. */
  async function score(text) {
    const ids = encode(tokenizer, text);
    if (ids.length < 2) throw new Error("The text needs at least 2 tokens, since the first is not scored.");
    if (ids.length > (model.context ?? Infinity)) {
      throw new Error(`The text has ${ids.length} tokens, and the model takes at most ${model.context}. Shorten it.`);
    }
    const feeds = { input_ids: row(ids), attention_mask: row(ids.map(() => 1)), labels: row(ids) };
    const outputs = await session.run(feeds, ["loss", "token_loss"]);
    const [loss] = outputs.loss.data;
    if (Number.isNaN(loss)) throw new Error("The loss is NaN. Is this the model's own tokenizer?");
    return { ids, losses: outputs.token_loss.data, loss, perplexity: Math.exp(loss) };
  }

  return { tokenizer, score };
}

/** The text's ids, with those that the tokenizer adds. A text that begins with its BOS does not get it twice. */
function encode(tokenizer, text) {
  // JavaScript's \s differs from the original tokenizer's on these two, so the ids can differ too.
  if (/[\u0085\uFEFF]/.test(text)) throw new Error("Remove U+0085 and U+FEFF (the byte order mark) from the text.");
  const own = (words) => tokenizer.encode(words, { add_special_tokens: false }).ids;
  const probe = tokenizer.encode("a").ids;
  const opening = probe.slice(0, probe.indexOf(own("a")[0]));
  const { ids } = tokenizer.encode(text);
  const start = own(text);
  return opening.every((id, place) => id === start[place]) ? ids.slice(opening.length) : ids;
}
