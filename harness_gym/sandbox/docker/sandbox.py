"""A container whose first process is a guest, and its roles: an agent's, a verifier's own, and a view."""

import asyncio
import errno
import tempfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from docker.errors import NotFound

from harness_gym.errors import InfraError, unknown
from harness_gym.sandbox.base import WORKDIR, Sandbox, encoded
from harness_gym.sandbox.container.archives import archive, check_size, moved
from harness_gym.sandbox.container.base import (
    LOADERS,
    Contained,
    blocking,
    check_processor,
    no_glibc,
    storage_limit,
)
from harness_gym.sandbox.container.spec import LOGS, Container, host_names, with_proxy
from harness_gym.sandbox.docker import containers, images
from harness_gym.sandbox.docker.containers import Group
from harness_gym.sandbox.docker.engine import Attachment, connect, doing
from harness_gym.sandbox.docker.settings import DockerSettings
from harness_gym.sandbox.docker.storage import EngineWatch
from harness_gym.sandbox.guest import bundle
from harness_gym.sandbox.guest.link import Link, SandboxLostError
from harness_gym.sandbox.logs import ending
from harness_gym.sandbox.network.proxy import Proxy
from harness_gym.sandbox.network.rules import NAMESERVER, PORT, Network, Rules
from harness_gym.sandbox.runtimes import PYTHON, Runtime

S = TypeVar("S", bound="InDocker")

_VIEW_SECONDS = 60
_WIRING_SECONDS = 120


class InDocker(Contained):
    _image: images.Image
    _name = "main"

    def __init__(self, group: Group, spec: Container, runtimes: Sequence[Runtime], workdir: str) -> None:
        super().__init__(Link(), workdir)
        self._group, self._engine, self._spec = group, group.engine, spec
        self._runtimes, self.machine = [PYTHON, *runtimes], group.engine.machine
        self._attachment: Attachment | None = None

    @property
    def _image_name(self) -> object:
        return getattr(self._spec.image, "context", self._spec.image)

    @abstractmethod
    def _create(self) -> str:
        """Find the image, make the container with `_create_guest`, and return its id. It blocks."""

    def _create_guest(self, arguments: containers.Arguments, verifier: str | None = None) -> str:
        check_processor(self._image_name, self._image["Os"], self._image["Architecture"], self.machine)
        host, config = arguments
        mounts = [images.guest_mount(self._engine)]
        mounts += [images.runtime_mount(self._engine, runtime) for runtime in self._runtimes]
        # If our process dies, the guest's input ends, and with it the guest and its container.
        host |= {
            "mounts": [*host.get("mounts", ()), *mounts],
            "auto_remove": True,
            "init": False,  # An engine may add one by default, and the guest must be PID 1.
            "log_config": {"type": "none"},
        }
        *program, code = bundle.command("docker.inside", verifier=verifier)
        config |= {"entrypoint": program, "command": [code], "stdin_open": True}
        return self._group.create(
            self._name, self._spec, self._image["Id"], host, working_dir=self.workdir, **config
        )

    async def boot(self) -> None:
        def create_and_start() -> Attachment:
            id = self._create()
            if self._image["Id"] not in self._engine.images_with_glibc:
                self._check_glibc(id)
                self._engine.images_with_glibc.add(self._image["Id"])
            with doing("start a container"):
                self._attachment = Attachment(self._engine.api, id)
                self._engine.api.start(id)
            return self._attachment

        attachment = await blocking(create_and_start)
        await asyncio.get_running_loop().create_unix_connection(lambda: self._link, sock=attachment.socket)
        try:
            await self.ping()
        except SandboxLostError:
            said = ending(attachment.errors)
            raise InfraError(f"The sandbox did not start: {said or 'its container ended at once.'}") from None

    async def wire(self, network: Network) -> None:
        """From a container of its own, so that this one never has the capability."""

        def run() -> None:
            host, config = containers.wiring(self._group.ids["main"])
            host["mounts"] = [images.guest_mount(self._engine), images.runtime_mount(self._engine, PYTHON)]
            # With services the engine's comes first, and some versions of it answer for them alone.
            second = str(NAMESERVER) if self._spec.services else None
            *program, code = bundle.command(
                "guest.netlink", port=PORT, ranges=Rules(network).redirected, second_nameserver=second
            )
            config |= {"entrypoint": program, "command": [code], "working_dir": "/"}
            spec = Container(image=self._spec.image)
            id = self._group.create("harness-gym-wiring", spec, self._image["Id"], host, **config)
            with doing("lead a container's connections to its proxy"):
                self._engine.api.start(id)
                if self._engine.api.wait(id, _WIRING_SECONDS)["StatusCode"]:
                    raise InfraError(f"The network could not be set up: {ending(self._engine.api.logs(id))}")

        await blocking(run)

    def _check_glibc(self, id: str) -> None:
        with doing("look into an image"):
            try:
                list(self._engine.api.get_archive(id, LOADERS.get(self._engine.machine, "/"))[0])
            except NotFound:
                raise no_glibc(self._image_name) from None

    async def with_tests(self, files: Mapping[str, str | bytes], user: str | None = None) -> Sandbox:
        """For where no agent can write to /tests."""
        contents = encoded(files)
        await self.ping()
        await blocking(lambda: self._put({f"tests/{name}": data for name, data in contents.items()}))
        return self

    def _put(self, items: Mapping[str, bytes | None]) -> None:
        """If the container is gone, that shows at its next use."""
        with archive(items) as data, doing("copy files into a container"), suppress(NotFound):
            self._engine.api.put_archive(self._group.ids["main"], "/", data)

    async def check_outside(self) -> None:
        await blocking(lambda: self._engine.check_still_up(self._group.spell))

    async def remove(self) -> None:
        with suppress(RuntimeError):  # No thread can start while Python exits. The reaper is there for that.
            await blocking(self._group.remove)
        if hasattr(self._link, "_transport"):
            self._link.abort()
        elif self._attachment:
            self._attachment.socket.close()


async def start(
    settings: DockerSettings,
    spec: Container | None,
    workdir: str | None,
    network: Network,
    runtimes: Sequence[Runtime],
) -> Sandbox:
    group = await _new_group(settings)
    if spec:
        return await _booted(_Agents(group, spec, runtimes, workdir, network))
    return await _booted(_WithoutImage(group, runtimes, workdir or WORKDIR, network))


async def _new_group(settings: DockerSettings) -> Group:
    return await blocking(lambda: Group(connect(), settings))


async def _booted(sandbox: S) -> S:
    try:
        await sandbox.boot()
        group, spec = sandbox._group, sandbox._spec
        limit = storage_limit(group.settings.storage_mb, spec)
        sandbox.keep(EngineWatch(sandbox.stop, limit, group, spec.services))
    except BaseException as error:
        if isinstance(error, InfraError):
            sandbox._engine.forget()
        await sandbox.close()
        raise
    return sandbox


class _WithoutImage(InDocker):
    def __init__(self, group: Group, runtimes: Sequence[Runtime], workdir: str, network: Network) -> None:
        super().__init__(group, Container(image=group.settings.image), runtimes, workdir)
        self._network = network

    def _create(self) -> str:
        settings = self._group.settings
        self._image = images.with_agent(self._engine, settings.image)
        arguments = containers.without_image(self.workdir, settings.disk_mb, self._runtimes, self._network)
        return self._create_guest(arguments)

    async def boot(self) -> None:
        await super().boot()
        if self._network:
            await self.wire(self._network)
            await Proxy(self._network).serve(self)


class _ServicesProxy(InDocker):
    """It holds the proxy's port for services, which start before the agent's container."""

    _name = "harness-gym-proxy"

    def _create(self) -> str:
        self._image = images.get(self._engine, self._spec.image)
        return self._create_guest(containers.services_proxy())


class _InImage(InDocker):
    """As it stands, a separate verifier's."""

    def __init__(
        self,
        group: Group,
        spec: Container,
        runtimes: Sequence[Runtime],
        workdir: str | None,
        network: Network,
    ) -> None:
        super().__init__(group, with_proxy(spec, network, _ServicesProxy._name), runtimes, WORKDIR)
        self._asked_workdir, self._network = workdir or spec.workdir, network

    def _layout(self) -> containers.Arguments:
        return {}, {}

    def _create(self) -> str:
        spec = self._spec
        self._image = images.get(self._engine, spec.image)
        named = self._asked_workdir or self._image["Config"].get("WorkingDir")
        self.workdir = named or spec.fallback_workdir
        for name, service in spec.services.items():
            self._group.start_service(name, service)
        id = self._create_guest(self._layout())
        # The engine would make our own working directory for root alone.
        is_ours = self.workdir == WORKDIR and not named
        self._put(dict.fromkeys([*LOGS, *[WORKDIR.lstrip("/")] * is_ours]))
        return id

    async def boot(self) -> None:
        proxy = Proxy(self._network) if self._network else None
        if self._spec.services:
            await blocking(lambda: self._group.connect(has_proxy=bool(proxy)))
        if self._spec.services and proxy:
            holder = _ServicesProxy(self._group, Container(image=self._spec.image), (), "/")
            await self.adopt(holder)
            await holder.boot()
            await proxy.listen(holder, "0.0.0.0")
        await super().boot()
        if proxy:
            await self.wire(self._network)
            await proxy.serve(self, host_names(self._spec) if self._spec.services else ())
        await self.bring_up(self._spec, self._image["Config"])


class _Agents(_InImage):
    """The agent could write to /tests, so a verifier gets a view."""

    def _layout(self) -> containers.Arguments:
        return containers.in_image(self._spec.volumes)

    async def with_tests(self, files: Mapping[str, str | bytes], user: str | None = None) -> Sandbox:
        contents = encoded(files)
        await self.ping()
        try:
            view = await self._open_view(user)
        except InfraError as error:
            # It starts among the agent's files and processes, and on the same disk. So only failing
            # without any of that shows an outside cause.
            await self.close()
            fresh = await _booted(
                _Agents(await _new_group(self._group.settings), self._bare, (), None, False)
            )
            try:
                await fresh._open_view(user)
            finally:
                await fresh.close()
            raise self.lose(f"The verifier's view did not start: {error}") from None
        for name, data in contents.items():
            await view.write(f"/tests/{name}", data)
        await view.stream(["chmod", "-R", "755", "/tests"], lambda *_: None, cwd="/")
        return view

    @property
    def _bare(self) -> Container:
        """Its image and settings, without anything that would run."""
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
        view = _View(self, await _new_group(self._group.settings), user)
        await self.adopt(view)
        try:
            async with asyncio.timeout(_VIEW_SECONDS):
                await view.boot()
        except TimeoutError:
            raise InfraError(f"The verifier's container did not start in {_VIEW_SECONDS} s.") from None
        return view

    async def start_another(self, container: Container, network: Network) -> Sandbox:
        another = _InImage(await _new_group(self._group.settings), container, (), None, network)
        return await self.adopt(await _booted(another))

    async def copy_to(self, other: Sandbox, path: str, to: str, service: str = "main") -> None:
        assert isinstance(other, InDocker)
        if service not in self._group.ids:
            raise unknown("service", service, self._group.ids)
        source, target = self._group.ids[service], other._group.ids["main"]

        def copy() -> None:
            with tempfile.TemporaryFile() as received:
                try:
                    for chunk in self._engine.api.get_archive(source, path)[0]:
                        check_size(received.tell() + received.write(chunk), path)
                except NotFound:
                    raise FileNotFoundError(errno.ENOENT, "No such file or directory", path) from None
                with moved(received, to) as data:
                    self._engine.api.put_archive(target, "/", data)

        try:
            await blocking(copy)
        except OSError:
            await self.check_outside()
            raise


class _View(InDocker):
    """See inside.py."""

    def __init__(self, agent: _Agents, group: Group, user: str | None) -> None:
        super().__init__(group, agent._bare, (), agent.workdir)
        self._agent, self._image, self.home = agent, agent._image, agent.home
        self.variables = agent.variables
        self._user = user or self._spec.user or self._image["Config"].get("User") or "0"

    def _create(self) -> str:
        return self._create_guest(containers.verifiers_view(self._agent._group.ids["main"]), self._user)

    async def with_tests(self, files: Mapping[str, str | bytes], user: str | None = None) -> Sandbox:
        return await self._agent.with_tests(files, user)
