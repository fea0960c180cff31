"""Small task folders for the tests."""

import textwrap

IMAGE = "harness-gym-test"
PYTHON = "/opt/harness-gym/python/bin/python3"
REWARD = "/logs/verifier/reward.txt"
SETTINGS = f'[environment]\ndocker_image = "{IMAGE}"\nnetwork_mode = "no-network"\nworkdir = "/app"\n'


def passes_if(condition):
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi > {REWARD}\n"


def write(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = textwrap.dedent(content).encode() if isinstance(content, str) else content
            (folder / name).write_bytes(data)
    return folder


def harbor(folder, files=(), *, top="", toml=""):
    """`top` comes before the table [environment] in task.toml, and `toml` goes on in it."""
    defaults = {
        "task.toml": f"{textwrap.dedent(top)}\n{SETTINGS}{textwrap.dedent(toml)}",
        "instruction.md": "Make the file done.\n",
        "tests/test.sh": passes_if("[ -f done ]"),
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    }
    return write(folder, defaults | dict(files))


def composed(folder, compose, files=()):
    return harbor(folder, {"environment/docker-compose.yaml": compose, **dict(files)})


def old(folder, files=()):
    defaults = {
        "task.yaml": "instruction: |-\n  Make the file done.\nmax_agent_timeout_sec: 90\ntags: [a]\n",
        "Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n",
        "docker-compose.yaml": """
            services:
              client:
                build: {dockerfile: Dockerfile}
                image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
                command: [sh, -c, sleep infinity]
                environment:
                  - TEST_DIR=${T_BENCH_TEST_DIR}
                volumes:
                  - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
            """,
        "run-tests.sh": "bash $TEST_DIR/check.sh\n",
        "tests/check.sh": """
            echo '=== short test summary info ==='
            echo 'PASSED t.py::test_folder'
            [ -f done ] && echo 'PASSED t.py::test_done' || echo 'FAILED t.py::test_done - assert 1 - 1'
            """,
        "solution.sh": "touch done\n",
    }
    return write(folder, defaults | dict(files))
