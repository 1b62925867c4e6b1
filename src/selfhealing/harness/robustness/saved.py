"""A saved controller in an experiment's `defences`, which is judged and not fitted again."""

from selfhealing.api.options import Options, UserPath


class Saved(Options):
    """A controller that `save` or `selfhealing heal` wrote."""

    saved: UserPath
    """Its file."""
    label: str = ""
    """Its name in tables. The default is the file's."""
    new_data: bool = False
    """Whether it was fitted on other data. Otherwise, of data without parts, only the fifth that
    `heal` leaves out is tested."""

    @property
    def title(self) -> str:
        return self.label or self.saved.stem
