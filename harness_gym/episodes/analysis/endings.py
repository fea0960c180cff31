"""Why an episode ended, where the harness's own words do not say."""

CUT_OFF = "The model's last reply was cut off at its token limit"


def after_cut_off(harness: str, error: str | None) -> str:
    """The error of a harness that gave up on such a reply. Its own words come after the cause."""
    if error and error.startswith(CUT_OFF):
        return error
    cause = f"{CUT_OFF}, so {harness} gave up. Raise max_tokens to allow longer replies."
    return f"{cause}\n{error}" if error else cause
