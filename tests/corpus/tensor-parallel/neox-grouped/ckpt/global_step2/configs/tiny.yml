{
  # as in GPT-NeoX's own configs
  "num_layers": 1,
  "hidden_size": 8,
  "num_attention_heads": 4,
  "seq_length": 6,
  "max_position_embeddings": 6,
  "pos_emb": "rotary",
  "no_weight_tying": true,
  "mlp_multiple_of": 4,
  "intermediate_size": 24,
  "num_kv_heads": 2,
}
