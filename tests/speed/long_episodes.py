"""What a long episode costs to save, to read and to keep as it comes. The peer saves its last request."""

import gzip
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.rollouts.journal import Journal

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.episodes.scripted import bash, episode


def cpu_seconds(work, *arguments):
    """The least of five."""
    taken = []
    for _ in range(5):
        started = time.process_time()
        work(*arguments)
        taken.append(time.process_time() - started)
    return min(taken)


def plain(played):
    gzip.compress(json.dumps(played.calls[-1].observation).encode(), compresslevel=6)


def journal(played, folder):
    kept = Journal(Path(folder) / ".replies.jsonl", played.origin)
    for call in played.calls:
        kept.add(call)


def main():
    for steps in 300, 1000, 3000:
        played = episode(*(bash(f"echo {n}", str(n)) for n in range(steps - 1)))
        with tempfile.TemporaryDirectory() as folder:
            saving, peer = cpu_seconds(save_episode, played, folder), cpu_seconds(plain, played)
            size = len(gzip.decompress(save_episode(played, folder).read_bytes()))
            print(
                f"{steps} steps: saved in {saving:.3f} CPU s, {saving / peer:.1f} times the peer; "
                f"{size / 1e6:.2f} MB raw; read in {cpu_seconds(hg.load_episodes, folder):.3f}; "
                f"replies kept in {cpu_seconds(journal, played, folder):.3f}"
            )
    with tempfile.TemporaryDirectory() as folder:
        for sample in range(3):
            save_episode(episode(bash("ls"), sample=sample), folder)
        tracemalloc.start()
        hg.load_episodes(folder)
        print(f"Reading three tiny episodes asks for {tracemalloc.get_traced_memory()[1] / 2**20:.2f} MiB")


if __name__ == "__main__":
    main()
