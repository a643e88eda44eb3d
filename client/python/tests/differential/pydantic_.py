"""Models of pydantic."""

import datetime
import enum
import typing

import pydantic
from pools import Pool, show_all
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, TypeAdapter

T = typing.TypeVar("T")
LIMIT = 100


class Role(str, enum.Enum):
    ADMIN = "admin"


class User(BaseModel):
    model_config = ConfigDict(validate_assignment=True, extra="forbid")
    name: typing.Annotated[str, pydantic.AfterValidator(str.title)]
    age: int = Field(1, gt=0, alias="years")
    role: Role = Role.ADMIN
    since: datetime.date = Field(default_factory=lambda: datetime.date(2020, 1, 1))
    friends: list["User"] = []
    _visits: int = PrivateAttr(default=0)

    @pydantic.field_validator("age")
    @classmethod
    def is_plausible(cls, age):
        if age > LIMIT:
            raise ValueError("too old")
        return age

    @pydantic.model_validator(mode="after")
    def counts(self):
        self._visits += 1
        return self

    @pydantic.computed_field
    @property
    def initial(self) -> str:
        return self.name[0]

    @pydantic.field_serializer("since")
    def year(self, since):
        return since.year


class Admin(User):
    level: int = 1


class Page(BaseModel, typing.Generic[T]):
    items: list[T]


class Numbers(pydantic.RootModel[list[int]]):
    pass


@pydantic.dataclasses.dataclass
class Size:
    width: int


@pydantic.validate_call
def double(x: int):
    return 2 * x


USERS, DEFAULT, UserPage = TypeAdapter(list[User]), User(name="ann"), Page[User]


def validates():
    user = User.model_validate({"name": "bob", "years": "3", "friends": [DEFAULT]})
    return user.model_dump_json(), user._visits, Admin(name="c"), DEFAULT.model_fields_set


def refuses():
    try:
        DEFAULT.age = 200
    except pydantic.ValidationError as error:
        return [it["msg"] for it in error.errors()]


def schemas():
    return User.model_json_schema(), list(Admin.model_fields)


def others():
    page = UserPage(items=[{"name": "d"}])
    return page, Numbers(["1"]), Size("2"), double("4"), USERS.validate_python([{"name": "e"}])


def derives():
    class Guest(User):
        days: int = 2

    return Guest(name="g").model_dump(), Page[int](items=["1"]).items


def raises():
    return Size("wide")


def older(user):
    return user.model_copy(update={"age": user.age + 1})


show_all(validates, refuses, schemas, others, derives, raises)
with Pool() as pool:
    back = list(pool.map(older, [DEFAULT, Admin(name="f")]))
    print(back, type(back[1]) is Admin, back[0].role is Role.ADMIN)


def subscripts():
    return Page[User] is UserPage, isinstance(UserPage(items=[]), Page[User])


def makes_a_page(kind):
    return Page[kind](items=[])


FLOATS = Page[float]
with Pool() as pool:
    print(pool.submit(subscripts).result(), type(pool.submit(makes_a_page, float).result()) is FLOATS)
