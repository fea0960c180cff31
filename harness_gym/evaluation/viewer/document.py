"""The page itself. Its policy lets only our own script and style run, and nothing come from elsewhere."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources

from harness_gym.console import progress
from harness_gym.episodes import DamagedEpisodeError
from harness_gym.episodes.display import STYLE, fragments, text
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.contents import Contents
from harness_gym.evaluation.viewer.index import Json, index
from harness_gym.evaluation.viewer.packs import Packer, Place, packed_pictures, screenshots_allowed
from harness_gym.evaluation.viewer.sections import sections

_SCRIPTS = "dom address data search overview training tasks list reader pictures watch main"
"""They are joined into one, in this order."""


def single_file(contents: Contents) -> str:
    packer, pictures = Packer(), {}
    allowed = screenshots_allowed([summary.behaviour["images"] for summary in contents.ids])
    with progress("Writing the report", len(allowed)) as advance:
        for (summary, id), screenshots in zip(contents.ids.items(), allowed, strict=True):
            try:
                episode = summary.episode()
                packer.add(summary, fragments(episode, inline_pictures=False))
                if screenshots:
                    pictures[f"pictures-{id}"] = packed_pictures(episode, screenshots)
            except DamagedEpisodeError as error:
                is_gone = summary.file and not summary.file.exists()
                problem = "Its file was deleted while this report was written." if is_gone else error
                packer.add(summary, [f'<article class="notice">{text(problem)}</article>'])
            advance(1)
    packer.flush()
    return page(contents.title, data_of(contents, packer.places), packer.packs | pictures)


def data_of(contents: Contents, places: Mapping[Summary, Place]) -> Json:
    return index(contents, places) | {"sections": sections(contents)}


def page(title: str, data: Json, packs: Mapping[str, bytes] | None = None) -> str:
    """Without `packs`, the page asks its server for them, and for news."""
    style = STYLE + _read("page.css")
    script = '"use strict";\n' + "\n".join(_read(f"script/{name}.js") for name in _SCRIPTS.split())
    sources = f"img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    sources += "; connect-src 'self'" * (packs is None)
    return _read("page.html").format(
        policy=f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'",
        title=text(title),
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        packs="\n".join(
            f'<script type="text/plain" id="pack-{name}">{base64.b64encode(pack).decode()}</script>'
            for name, pack in (packs or {}).items()
        ),
    )


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
