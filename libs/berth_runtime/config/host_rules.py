"""The host constraints and fitness that a pool gives to each of its jobs."""

from pydantic import field_validator

from berth_core.syntax.host_rules import HostRules, parse_constraints, parse_fitness
from berth_runtime.config.base import Section


class HostRuleSettings(Section):
    host_constraints: str = ""
    soft_host_constraints: str = ""
    fitness: str = ""

    @property
    def host_rules(self) -> HostRules:
        constraints = parse_constraints(self.host_constraints) + parse_constraints(
            self.soft_host_constraints, soft=True
        )
        return HostRules(constraints, parse_fitness(self.fitness) if self.fitness else None)

    @field_validator("host_constraints", "soft_host_constraints")
    @classmethod
    def _check_constraints(cls, text: str) -> str:
        parse_constraints(text)
        return text

    @field_validator("fitness")
    @classmethod
    def _check_fitness(cls, text: str) -> str:
        if text:
            parse_fitness(text)
        return text
