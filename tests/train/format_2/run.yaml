model: {name: model, pretrained: false}
data: {files: a.jsonl, seq_len: 16, packing: best_fit, order: by_cost}
train: {steps: 5, batch_size: 2, lr: 3e-2}
output: out
