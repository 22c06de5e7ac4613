# What made this run. Edit it, and run it with another `--out`.
recipe: finetune
inputs:
  adapter: ../adapter
  data: ../chats.jsonl
  model: ../model
data.max_records: 12
eval.every: 2
train.global_batch: 2
train.steps: 4
