"""Programs that run in the sandbox: the verifiers' probes, and files that tasks start with."""
