# Rendered for each point of job.yaml: a Llama of about 1B parameters, on generated tokens.
general: {project: parallelism, run: "${{ label }}", seed: 1}
parallelism: {dp: ${{ dp }}, tp: ${{ tp }}, pp: ${{ pp }}, pp_engine: 1f1b, tp_mode: REDUCE_SCATTER}
tokens:
  sequence_length: 4096
  micro_batch_size: ${{ mbz }}
  batch_accumulation_per_replica: ${{ accum }}
  train_steps: 20
profiler: {profiler_export_path: "${{ output }}/profiler"}
checkpoints: {checkpoints_path: "${{ output }}/checkpoints", checkpoint_interval: 1000}
logging: {iteration_step_info_interval: 1}

model:
  init_method: {std: 0.02}
  model_config:
    is_llama_config: true
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 20
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 4096
    vocab_size: 32000
optimizer:
  zero_stage: 1
  weight_decay: 0.1
  clip_grad: 1.0
  accumulate_grad_in_fp32: true
  learning_rate_scheduler: {learning_rate: 0.0003, lr_warmup_steps: 2, lr_warmup_style: linear, lr_decay_style: cosine}
  optimizer_factory: {name: adamW, adam_beta1: 0.9, adam_beta2: 0.95, adam_eps: 1.0e-8, torch_adam_is_fused: true}
tokenizer: {tokenizer_name_or_path: null}
data_stages:
  - {name: generated, start_training_step: 1, data: {dataset: null, seed: 1}}
