"""The `[schedule]` table."""

from typing import Literal

from pydantic import Field

from fedens.errors import InputError
from fedens.settings import Section


class ScheduleSettings(Section):
    name: Literal["rounds"] = "rounds"
    clients_per_round: int | None = Field(default=None, ge=1)  # by default all

    def cohort_size(self, clients: int) -> int:
        if (self.clients_per_round or 0) > clients:
            raise InputError(
                f"schedule.clients_per_round = {self.clients_per_round}, but there are only "
                f"{clients} clients. Lower it, or leave it out to use them all."
            )
        return self.clients_per_round or clients
