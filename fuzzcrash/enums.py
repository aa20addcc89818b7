"""The base of the enums that users see and store."""

from enum import StrEnum


class TextEnum(StrEnum):
    """An enum whose members are stored, printed and compared as their text."""

    def __repr__(self) -> str:
        # Cases and settings are told apart by their repr, which must be the same for a member and for its text.
        return repr(self.value)
