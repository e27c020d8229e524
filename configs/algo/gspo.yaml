name: gspo
ratio: geometric
epsilon: 3e-4
epsilon_high: 4e-4
