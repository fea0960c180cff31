"""`harness-gym view --watch`, on a run that changes."""

import http.client
import json
import shutil
import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import harness_gym as hg
from harness_gym.cli import app
from harness_gym.episodes import files, save_episode
from harness_gym.evaluation.viewer import server
from harness_gym.evaluation.viewer.live import LiveReport
from harness_gym.storage import header
from tests.episodes.scripted import bash, episode
from tests.episodes.test_atif import ANSWER, USER, trajectory, write
from tests.evaluation import runs
from tests.evaluation.browsing import open_episode, rows, watching
from tests.support import python


def get(url, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("GET", path, headers={"Host": host} if host else {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def test_a_run_is_followed_from_before_its_start(page, tmp_path):
    run = tmp_path / "run"
    with watching(run) as url:
        page.goto(url)
        expect(page.locator("#problem")).to_contain_text("There is no folder")
        run.mkdir()
        expect(page.locator("#nothing")).to_contain_text("There are no episodes yet.")
        expect(page.locator("#problem")).to_be_hidden()
        save_episode(episode(version=0), run / "scores/0")
        (run / "run.json").write_text(json.dumps(header("run", 2) | {"stages": {"at the start": 0}}))
        runs.write_metrics(run / "sft", [{"step": n, "loss": 1 / n} for n in (1, 2)])
        expect(page.locator("#scores td a")).to_have_text("at the start")
        expect(page.locator("#curves figcaption")).to_have_text("sft: loss 0.5")
        runs.write_metrics(run / "sft", [{"step": n, "loss": 1 / n} for n in (1, 2, 4)])
        expect(page.locator("#curves figcaption")).to_have_text("sft: loss 0.25")
        assert page.inner_text("#live") == "live"
    expect(page.locator("#live")).to_have_text("not connected")
    page.click("nav >> text=Episodes")
    expect(page.locator("#episode")).to_contain_text("Is harness-gym view still running?")


def test_the_reader_keeps_their_place_as_episodes_come_change_and_go(page, tmp_path):
    def keep(number, answer="Done."):
        return runs.keep(
            runs.trained(*runs.HONEST * 2, batch=1, task_id=f"t{number}", answer=answer), tmp_path
        )

    def place():
        row = page.locator("#list a", has_text="t31 ").bounding_box()
        scroll = page.eval_on_selector("#episode", "pane => pane.scrollTop")
        return page.url, row["y"], scroll, page.locator("#episode details[open]").all_inner_texts()

    files = {number: keep(number) for number in range(10, 50)}
    with watching(tmp_path) as url:
        page.goto(f"{url}#episodes?status=passed&search=make")
        expect(page.locator("#count")).to_have_text("40 of 40 episodes")
        page.eval_on_selector("#list", "list => list.scrollTop = 1300")
        open_episode(page, "t30 #0")
        page.click("#episode >> text=3 tools")
        page.eval_on_selector("#episode", "pane => pane.scrollTop = 300")
        before = place()

        for number in range(5):
            keep(number)
        runs.keep(runs.trained(batch=1, task_id="without the word"), tmp_path)
        files[11].unlink()
        expect(page.locator("#count")).to_have_text("44 of 45 episodes")
        assert place() == before

        keep(30, answer="Played again.")
        expect(page.locator("#episode")).to_contain_text("Played again.")
        assert place() == before

        files[30].unlink()
        expect(page.locator("#context")).to_contain_text("The run has deleted this episode.")
        assert "Played again." in page.inner_text("#episode") and place()[2:] == before[2:]


def test_a_batch_stays_open_and_says_when_it_becomes_a_sample(page, tmp_path):
    runs.write_trainer(tmp_path)
    with watching(tmp_path) as url:
        page.goto(f"{url}#training")
        page.click("#batches >> text=batch 1")
        runs.keep(runs.trained(batch=3), tmp_path)
        min((tmp_path / "episodes/batch-0001").iterdir()).unlink()
        shutil.rmtree(tmp_path / "episodes/batch-0002")
        expect(page.locator("#batches b")).to_have_text(["validation", "batch 1", "validation", "batch 3"])
        expect(page.locator("#batch .notice")).to_contain_text("3 of the 4 episodes")
        assert page.inner_text("#batch h2") == "GRPO · batch 1" and len(rows(page, "#batch")) == 3


def test_only_new_and_changed_files_are_read(tmp_path, monkeypatch, caplog):
    read, original = [], files.read_episode
    monkeypatch.setattr(files, "read_episode", lambda file: read.append(file) or original(file))
    report, (a, b) = LiveReport(tmp_path, []), (save_episode(episode(task_id=id), tmp_path) for id in "ab")
    (damaged := tmp_path / "c.episode.json.gz").write_bytes(b"{")
    first = report.data()
    assert report.data() is first and read == [a, b, damaged] and caplog.text.count("Left out") == 1

    save_episode(episode(bash("ls"), task_id="b"), tmp_path)
    a.unlink()
    [entry] = report.data()["episodes"]
    assert read[3:] == [b] and (entry["id"], entry["steps"]) == (first["episodes"][1]["id"], 2)
    assert report.pack(entry["pack"]) and not report.pack(first["episodes"][0]["pack"])


def test_a_harbor_trial_gets_its_reward_when_its_result_comes(tmp_path):
    def seen():
        return {each["id"]: (each["sample"], each["status"]) for each in report.data()["episodes"]}

    report, result = (
        LiveReport(tmp_path, []),
        {"task_name": "t", "verifier_result": {"rewards": {"reward": 1}}},
    )
    write(tmp_path / "b/agent/trajectory.json", trajectory(USER, ANSWER))
    [(id, (_, status))] = seen().items()
    assert status == "invalid"
    write(tmp_path / "b/result.json", result)
    assert seen() == {id: (0, "passed")}
    write(tmp_path / "a/agent/trajectory.json", trajectory(USER, ANSWER))
    write(tmp_path / "a/result.json", result)
    assert seen()[id] == (0, "passed") and sorted(seen().values()) == [(0, "passed"), (1, "passed")]


def test_a_file_that_goes_while_a_report_is_made_costs_only_itself(tmp_path, monkeypatch, caplog):
    a, b, _ = (save_episode(episode(task_id=id), tmp_path) for id in "abc")
    original = files.read_episode
    monkeypatch.setattr(files, "read_episode", lambda file: a.unlink(missing_ok=True) or original(file))
    report = hg.Report(tmp_path)
    b.unlink()
    assert report.scores.rows[0]["tasks"] == 2 and report.save(tmp_path / "r.html") and not caplog.text


def test_it_serves_only_the_report_and_only_under_its_own_names(tmp_path):
    file = save_episode(episode(), tmp_path)
    with watching(tmp_path) as url:
        for host in None, "localhost:9000", "[::1]":
            assert get(url, "/", host)[0] == 200
        for host in "example.com", "localhost.example.com", "127.0.0.1.example.com:80":
            assert [get(url, path, host)[0] for path in ("/", "/data")] == [403, 403]
        for path in f"/{file.name}", f"/packs/{file.name}", f"/packs/../{file.name}", "/packs/", "/page.css":
            assert get(url, path)[0] == 404
        revision = json.loads(get(url, "/data")[1])["revision"]
        assert get(url, f"/data?since={revision}") == (200, b"null")


def test_the_command_listens_on_loopback_and_stops_on_ctrl_c(tmp_path):
    with python("from harness_gym.cli import main; main()", "view", tmp_path, "--watch", "--port", 0) as view:
        try:
            url = view.stdout.readline().strip()
            assert get(url, "/")[0] == 200
            sockets = psutil.Process(view.pid).net_connections()
            assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)):  # As a browser keeps one open.
                view.send_signal(signal.SIGINT)
                assert view.wait() == 0
            assert "Traceback" not in view.stderr.read() and list(tmp_path.iterdir()) == []
        finally:
            view.kill()


def test_a_port_in_use_is_passed_over_unless_it_was_asked_for(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_PORT", port := taken.getsockname()[1])
        with server.listening(LiveReport(tmp_path, []), None) as other:
            assert other.server_port != port
        for options, message in [
            (["--watch", "--port", str(port)], "Pass another --port"),
            (["--watch", "--out", "r.html"], "writes no file"),
            (["--port", "0"], "is for --watch"),
        ]:
            with pytest.raises(hg.HarnessGymError, match=message):
                CliRunner().invoke(app, ["view", str(tmp_path), *options], catch_exceptions=False)
