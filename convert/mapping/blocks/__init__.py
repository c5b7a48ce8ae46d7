"""The parts that several families share: attention, RoPE, experts, state spaces and MTP layers."""
