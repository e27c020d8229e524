name: grpo
