name: grpo
epsilon: 0.2
beta: 0.0
