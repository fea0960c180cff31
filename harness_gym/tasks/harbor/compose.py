"""From docker-compose.yaml to the agent's container and the services beside it."""

import graphlib
import posixpath
from collections.abc import Mapping
from dataclasses import replace

from harness_gym.errors import UsageError
from harness_gym.sandbox.container import Build, Container
from harness_gym.tasks.harbor.compose_file import Building, ComposeFile, Service
from harness_gym.tasks.harbor.documents import read_yaml, validate
from harness_gym.tasks.harbor.folder import Folder
from harness_gym.tasks.harbor.mounts import mounts_of
from harness_gym.tasks.harbor.variables import interpolate, parse_env_file, shared

COMPOSE = "docker-compose.yaml"
MAIN = "main"


def read_compose(
    folder: Folder, home: str, agents: str, given: Mapping[str, str], image: str | Build | None = None
) -> Container:
    """The file is in `home`. `agents` names the agent's service, which has `image` unless it names one."""
    path, dotenv = posixpath.join(home, COMPOSE), posixpath.join(home, ".env")
    variables = {**shared(), **given}
    if (folder.root / dotenv).is_file():
        variables = parse_env_file(folder.text(dotenv), variables) | variables
    file = validate(ComposeFile, interpolate(read_yaml(folder, path, as_text=True), variables), path)
    services = {name: each for name, each in file.services.items() if not each.profiles}
    services.setdefault(agents, Service())
    try:
        return _Project(folder, home, agents, services, variables).container(image)
    except UsageError as error:
        raise UsageError(f"in {path}, {error}") from None


def to_build(folder: Folder, home: str, building: Building, args: Mapping[str, str]) -> Build:
    context = folder.inside(posixpath.join(home, building.context))
    dockerfile = context / building.dockerfile
    if not folder.inside(dockerfile).is_file():
        raise UsageError(f"there is no {posixpath.relpath(dockerfile, folder.root)}")
    folder.inside(context / ".dockerignore")
    return Build(context, building.dockerfile, args, building.target)


class _Project:
    def __init__(
        self,
        folder: Folder,
        home: str,
        agents: str,
        services: Mapping[str, Service],
        variables: Mapping[str, str],
    ) -> None:
        self._folder, self._home, self._agents = folder, home, agents
        self._services, self._variables = services, variables
        self._mounts = mounts_of(folder, home, agents, services)

    def container(self, image: str | Build | None) -> Container:
        if len({frozenset(each.networks or ["default"]) for each in self._services.values()}) > 1:
            raise UsageError("networks that keep services apart are not supported")
        if self._agents != MAIN and MAIN in self._services:
            raise UsageError(f"only the agent's service can be named {MAIN}")
        others = {name: self._translate(name, None) for name in self._order()}
        return replace(self._translate(self._agents, image), services=others)

    def _order(self) -> list[str]:
        needs: dict[str, list[str]] = {}
        for name, service in self._services.items():
            required = [other for other, how in service.depends_on.items() if how.required]
            if missing := set(required) - self._services.keys():
                raise UsageError(f"{name} depends on {min(missing)}, which is no service")
            if self._agents in service.depends_on:
                raise UsageError(f"depends_on: {self._agents} is not supported, since that starts last")
            linked = (link.partition(":")[0] for link in service.links)
            needs[name] = [other for other in [*service.depends_on, *linked] if other in self._services]
        try:
            return [name for name in graphlib.TopologicalSorter(needs).static_order() if name != self._agents]
        except graphlib.CycleError:
            raise UsageError("depends_on forms a circle") from None

    def _translate(self, name: str, default: str | Build | None) -> Container:
        service, (volumes, copies) = self._services[name], self._mounts[name]
        awaited = (each.depends_on[name] for each in self._services.values() if name in each.depends_on)
        return Container(
            image=self._image(name, default),
            env=self._env(service),
            user=service.user,
            workdir=service.working_dir,
            entrypoint=service.entrypoint,
            command=service.command,
            cpus=service.cpus or service.deploy.resources.limits.cpus,
            memory_mb=service.mem_limit or service.deploy.resources.limits.memory,
            healthcheck=service.healthcheck.check,
            aliases=self._aliases(name),
            volumes=volumes,
            copies=copies,
            runs_once=any(how.condition == "service_completed_successfully" for how in awaited),
        )

    def _image(self, name: str, default: str | Build | None) -> str | Build:
        service = self._services[name]
        builders = (each.build for each in self._services.values() if each.image == service.image)
        if building := service.build or (service.image and next(filter(None, builders), None)):
            return to_build(self._folder, self._home, building, self._filled(building.args))
        if image := default if isinstance(default, Build) else service.image or default:
            return image
        raise UsageError(f"the service {name} has neither an image nor a build")

    def _env(self, service: Service) -> dict[str, str]:
        env: dict[str, str] = {}
        for file in service.env_file:
            path = posixpath.join(self._home, file.path)
            if file.required or self._folder.has(path):
                env |= parse_env_file(self._folder.text(path), self._variables)
        return env | self._filled(service.environment)

    def _filled(self, assignments: Mapping[str, str | None]) -> dict[str, str]:
        """A name without a value takes that of the variable, if there is one."""
        values = {key: self._variables.get(key) if v is None else v for key, v in assignments.items()}
        return {key: value for key, value in values.items() if value is not None}

    def _aliases(self, name: str) -> list[str]:
        service = self._services[name]
        names = [name if name == self._agents != MAIN else None, service.hostname, service.container_name]
        names += [alias for network in service.networks.values() for alias in network.aliases]
        links = (link.partition(":") for each in self._services.values() for link in each.links)
        names += [alias for target, _, alias in links if target == name]
        return list(dict.fromkeys(filter(None, names)))
