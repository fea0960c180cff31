import psutil

from harness_gym import background
from tests.support import descendants, eventually, play, task

COPY = "cp name.txt hello.txt"


def spare_of(env):
    spare = env.unwrapped.harness.sandboxes._spare
    eventually(spare.done)
    return spare.result()


def test_the_next_episode_gets_the_spare_if_it_fits(make):
    before, env = descendants(), make()
    env.reset()
    spare = spare_of(env)
    assert play(env, "ls")[0] == ["name.txt"]
    assert env.unwrapped._attempt.sandbox is spare
    assert play(env, "pwd", task=task(workdir="/app"))[0] == ["/app"]
    env.close()
    assert not descendants() - before


def test_a_spare_that_died_is_replaced(make):
    env = make()
    env.reset()
    spare = spare_of(env)
    psutil.Process(spare._guest).kill()
    background.run(spare._link.closed.wait())
    assert play(env, COPY)[1][1] == 1
