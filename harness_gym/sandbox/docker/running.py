"""A sandbox whose guest is the first process of a container."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from docker.errors import NotFound

from harness_gym import background
from harness_gym.console import plain
from harness_gym.errors import InfraError, unknown
from harness_gym.sandbox.container import Container
from harness_gym.sandbox.docker import images, layout, volumes
from harness_gym.sandbox.docker.archives import archive, copy_between
from harness_gym.sandbox.docker.attach import Attachment
from harness_gym.sandbox.docker.engine import connect, doing
from harness_gym.sandbox.docker.group import Group
from harness_gym.sandbox.docker.settings import DockerSandbox
from harness_gym.sandbox.link import Link, SandboxLostError
from harness_gym.sandbox.runtimes import PYTHON, Runtime
from harness_gym.sandbox.sandbox import WORKDIR, Sandbox, check_test_paths

T = TypeVar("T")

_LOADERS = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}
_SETTLING_SECONDS = 2
"""For what has no health check. Tasks count on the time that other runners take to start an agent."""
_VIEW_SECONDS = 60
_FIND_HOME = 'mkdir -p "$HOME" 2>/dev/null && [ -w "$HOME" ] && printf %s "$HOME"'


async def start(
    settings: DockerSandbox,
    spec: Container | None,
    workdir: str | None,
    network: bool,
    runtimes: Sequence[Runtime],
    has_agent: bool = True,
) -> "_InDocker":
    group = await _blocking(lambda: Group(connect(), settings))
    sandbox = _InDocker(group, spec, [PYTHON, *runtimes], needs_view=has_agent and spec is not None)
    try:
        await sandbox.boot(lambda: sandbox.create(workdir, network))
        if spec:
            await sandbox.bring_up(spec)
    except BaseException as error:
        if isinstance(error, InfraError):
            group.engine.forget()
        await sandbox.close()
        raise
    return sandbox


class _InDocker(Sandbox):
    """`spec` is None for a task without an image. `needs_view` says that an agent could write to /tests."""

    def __init__(
        self, group: Group, spec: Container | None, runtimes: Sequence[Runtime], needs_view: bool
    ) -> None:
        super().__init__(Link(), WORKDIR)
        self._group, self._engine, self._spec, self._runtimes = group, group.engine, spec, runtimes
        self._needs_view, self.machine = needs_view, group.engine.machine
        self._dependants: list[Sandbox] = []
        self._attachment: Attachment | None = None
        self._entrypoint: asyncio.Task[int] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._why_lost = ""

    def create(self, workdir: str | None, network: bool) -> str:
        settings, spec = self._group.settings, self._spec
        if spec is None:
            self._image, self.workdir = images.with_agent(self._engine, settings.image), workdir or WORKDIR
            arguments = layout.without_image(self.workdir, settings.disk_mb, self._runtimes)
            spec = Container(image=settings.image)
        else:
            self._image = images.get(self._engine, spec.image)
            arguments = layout.in_image(self._needs_view, spec.volumes)
            own = spec.workdir or self._image["Config"].get("WorkingDir")
            self.workdir = workdir or own or spec.fallback_workdir
        self._group.connect(spec, network)
        for name, service in spec.services.items():
            self._group.start_service(name, service)
        id = self._create_guest(spec, arguments, None)
        if self._spec:
            # The engine would make our own working directory for root alone.
            is_ours = self.workdir == WORKDIR and not (workdir or own)
            self._put(dict.fromkeys([*layout.LOGS, *[WORKDIR.lstrip("/")] * is_ours]))
        return id

    def _create_guest(self, spec: Container, arguments: layout.Arguments, verifier: str | None) -> str:
        host, config = arguments
        mounts = [volumes.guest_mount(self._engine)]
        mounts += [volumes.runtime_mount(self._engine, runtime) for runtime in self._runtimes]
        # If our process dies, the guest's input ends, and with it the guest and its container.
        host |= {
            "mounts": [*host.get("mounts", ()), *mounts],
            "auto_remove": True,
            "log_config": {"type": "none"},
        }
        program = [PYTHON.command, "-I", "-S", f"{volumes.GUEST}/entry.py"]
        config |= {"entrypoint": program, "command": [json.dumps({"verifier": verifier})], "stdin_open": True}
        return self._group.create("main", spec, self._image["Id"], host, working_dir=self.workdir, **config)

    async def boot(self, create: Callable[[], str]) -> None:
        def create_and_start() -> Attachment:
            id = create()
            if self._image["Id"] not in self._engine.images_with_glibc:
                self._check_glibc(id)
                self._engine.images_with_glibc.add(self._image["Id"])
            with doing("start a container"):
                self._attachment = Attachment(self._engine.api, id)
                self._engine.api.start(id)
            return self._attachment

        attachment = await _blocking(create_and_start)
        await asyncio.get_running_loop().create_unix_connection(lambda: self._link, sock=attachment.socket)
        try:
            await self.ping()
        except SandboxLostError:
            said = plain(attachment.errors.decode(errors="replace")).strip()
            raise InfraError(f"The sandbox did not start: {said or 'its container ended at once.'}") from None

    def _check_glibc(self, id: str) -> None:
        with doing("look into an image"):
            try:
                list(self._engine.api.get_archive(id, _LOADERS.get(self._engine.machine, "/"))[0])
            except NotFound:
                name = self._spec.image if self._spec else self._group.settings.image
                raise InfraError(
                    f"The image {getattr(name, 'context', name)} has no glibc for {self._engine.machine}, "
                    "which our programs need. Alpine has musl instead: base it on Debian or Ubuntu."
                ) from None

    async def bring_up(self, spec: Container) -> None:
        """Do what the engine would have done for the image, had the guest not taken its place."""
        self.home = (await self.run(["/bin/sh", "-c", _FIND_HOME])).stdout or "/tmp"
        argv = _main_program(spec, self._image)
        idles = " ".join(argv) in ("", "sleep infinity", "sh -c sleep infinity")
        if not idles:
            self._entrypoint = asyncio.create_task(self.stream(argv, lambda *_: None, max_output=1))
            await asyncio.sleep(0)
        if spec.healthcheck:
            if problem := await self.until_healthy(spec.healthcheck):
                raise InfraError(f"The container did not come up. {problem}")
        elif not idles or any(not (each.healthcheck or each.runs_once) for each in spec.services.values()):
            await asyncio.sleep(_SETTLING_SECONDS)

    async def with_tests(self, files: Mapping[str, str | bytes], user: str | None = None) -> Sandbox:
        check_test_paths(files)
        contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        await self.ping()
        if not self._needs_view:
            await _blocking(lambda: self._put({f"tests/{name}": data for name, data in contents.items()}))
            return self
        try:
            view = await self._open_view(user)
        except InfraError as error:
            # It starts among the agent's files and processes, and on the same disk. So only failing
            # without any of that shows an outside cause.
            await self.close()
            fresh = await start(self._group.settings, self._bare, None, False, ())
            try:
                await fresh._open_view(user)
            finally:
                await fresh.close()
            self._why_lost = f"The verifier's view did not start: {error}"
            raise SandboxLostError(self._why_lost) from None
        for name, data in contents.items():
            await view.write(f"/tests/{name}", data)
        await view.stream(["chmod", "-R", "755", "/tests"], lambda *_: None, cwd="/")
        return view

    def _put(self, items: Mapping[str, bytes | None]) -> None:
        """If the container is gone, that shows at its next use."""
        with archive(items) as data, doing("copy files into a container"), suppress(NotFound):
            self._engine.api.put_archive(self._group.ids["main"], "/", data)

    @property
    def _bare(self) -> Container:
        """Its image and settings, without anything that would run."""
        assert self._spec
        spec = self._spec
        return Container(
            image=spec.image,
            env=spec.env,
            user=spec.user,
            entrypoint=(),
            cpus=spec.cpus,
            memory_mb=spec.memory_mb,
        )

    async def _open_view(self, user: str | None) -> Sandbox:
        view = _View(self, Group(self._engine, self._group.settings))
        await self._adopt(view)
        user = user or self._bare.user or self._image["Config"].get("User") or "0"
        arguments = layout.verifiers_view(self._group.ids["main"])
        try:
            async with asyncio.timeout(_VIEW_SECONDS):
                await view.boot(lambda: view._create_guest(self._bare, arguments, user))
        except TimeoutError:
            raise InfraError(f"The verifier's container did not start in {_VIEW_SECONDS} s.") from None
        return view

    async def start_another(self, container: Container, network: bool) -> Sandbox:
        another = await start(self._group.settings, container, None, network, (), has_agent=False)
        await self._adopt(another)
        return another

    async def _adopt(self, dependant: Sandbox) -> None:
        """A verifier goes on by itself when its episode is given up."""
        if self._closing:
            await dependant.close()
            raise SandboxLostError("The sandbox is gone.")
        self._dependants.append(dependant)

    async def copy_to(self, other: Sandbox, path: str, to: str, service: str = "main") -> None:
        assert isinstance(other, _InDocker)
        if service not in self._group.ids:
            raise unknown("service", service, self._group.ids)
        source, target = self._group.ids[service], other._group.ids["main"]
        try:
            await _blocking(lambda: copy_between(self._engine.api, source, path, target, to))
        except OSError:
            await self.check_outside()
            raise

    async def ping(self) -> None:
        if self._why_lost:
            raise SandboxLostError(self._why_lost)
        await super().ping()

    async def check_outside(self) -> None:
        def ping() -> None:
            with doing("answer"):
                self._engine.api.ping()

        await _blocking(ping)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        # Ours first: a view that the agent has stopped while it starts cannot be removed before.
        with suppress(RuntimeError):  # No thread can start while Python exits. The reaper is there for that.
            await _blocking(self._group.remove)
        await asyncio.gather(*(each.close() for each in self._dependants))
        if hasattr(self._link, "_transport"):
            self._link.abort()
        elif self._attachment:
            self._attachment.socket.close()
        if self._entrypoint:
            await background.cancel(self._entrypoint)


class _View(_InDocker):
    def __init__(self, agent: _InDocker, group: Group) -> None:
        super().__init__(group, agent._spec, [PYTHON], needs_view=True)
        self._agent, self._image, self.workdir, self.home = agent, agent._image, agent.workdir, agent.home

    async def with_tests(self, files: Mapping[str, str | bytes], user: str | None = None) -> Sandbox:
        return await self._agent.with_tests(files, user)


def _main_program(spec: Container, image: images.Image) -> list[str]:
    """As for the engine, an entrypoint that replaces the image's also drops the image's command."""
    config = image["Config"] if spec.entrypoint is None else {"Entrypoint": spec.entrypoint}
    otherwise = config.get("Cmd") if spec.keeps_command else ["sh", "-c", "sleep infinity"]
    return [*(config.get("Entrypoint") or ()), *(spec.command or otherwise or ())]


async def _blocking(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(background.in_thread(work))
