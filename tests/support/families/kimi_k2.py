ROWS = {}
# transformers has no model of this type. A multimodal test converts the tiny DeepSeek V3 under its name.
WITHOUT_A_ROW = ["kimi_k2"]
