"""What only an operator may see of a store's failure."""


class Detail(Exception):
    """The cause of a `StoreError`: where the store is, and the first line of what its driver said.

    The error's own message has neither, since that is stored and served.
    """

    def __init__(self, where: str, said: object = "") -> None:
        line = str(said).partition("\n")[0]
        super().__init__(f"{where}: {line}" if line else where)
