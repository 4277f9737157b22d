// The loss from model.onnx in onnxruntime-web.    node loss.js FOLDER ID ID ...
import { existsSync, readFileSync } from "node:fs";
import { InferenceSession, Tensor } from "onnxruntime-web";

const [folder, ...numbers] = process.argv.slice(2);
const path = "model.onnx.data";
const externalData = existsSync(`${folder}/${path}`) ? [{ path, data: readFileSync(`${folder}/${path}`) }] : [];
const session = await InferenceSession.create(readFileSync(`${folder}/model.onnx`), { externalData });

const row = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
const { loss } = await session.run({
  input_ids: row(numbers),
  attention_mask: row(numbers.map(() => 1)),
  labels: row(numbers),
});
console.log(loss.data[0]);
