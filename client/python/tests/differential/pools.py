"""The pool that a script runs on, which the variable POOL names."""

import os


def Pool(max_workers=1, **options):
    if os.environ["POOL"] == "kaon":
        import kaon

        return kaon.Executor(max_workers, local=True, **options)
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    return ProcessPoolExecutor(max_workers, multiprocessing.get_context("fork"), **options)


def show(pool, function, *args, **kwargs):
    """Prints what a call gives or raises."""
    future = pool.submit(function, *args, **kwargs)
    error = future.exception()
    name = getattr(function, "__name__", type(function).__name__)
    print(
        name,
        repr(future.result()) if error is None else f"raised {type(error).__name__}: {error}",
        flush=True,
    )


def show_all(*functions, **options):
    """Makes the calls in turn, on one worker."""
    with Pool(**options) as pool:
        for function in functions:
            show(pool, function)
