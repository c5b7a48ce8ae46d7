"""The tokens to which llama.cpp gives a type by their text, whatever a file says."""

# Control tokens that end a reply.
STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<eos>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<｜end▁of▁sentence｜>",
}
PRINTED = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}  # user-defined tokens
HIDDEN_THINKING = "hidden-thinking"  # the code of the warning that a reply's <think> would not be printed
