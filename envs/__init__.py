"""The envs. Make them with `gym.make`."""
