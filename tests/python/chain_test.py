"""Steps, contexts, locks and the ways to combine middlewares, on one node."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError

from chains import Broken, ChainTest, Gate, brackets, fails, log, logs

from towline.middleware import Chain, Context, Lock, parallel, serial, wrap

A = logs(0)
B = logs(1)


def Y(context):
    log(context, 0)
    yield
    log(context, 0)


class Scenario(ChainTest):
    def test_serial_pipeline(self):
        chain = self.chain()
        for middleware in A, B, A, B:
            chain.forward(middleware)
        self.assert_log(chain, [0, 1, 0, 1])
        chain.renew()
        self.assertEqual(chain.context.total_step, 1)
        for middleware in A, B:
            chain.forward(middleware)
        self.assert_log(chain, [0, 1])

    def test_serial_yield_pipeline(self):
        chain = self.chain()
        chain.forward(Y)
        chain.forward(B)
        self.assertEqual(chain.stacked, 1)
        chain.backward()
        self.assert_log(chain, [0, 1, 0])
        self.assertEqual(chain.stacked, 0)

    def test_async_pipeline(self):
        chain = self.chain(async_mode=True)
        for middleware in A, B, A, B:
            chain.forward(middleware)
            chain.sync()
        chain.backward()
        self.assert_log(chain, [0, 1, 0, 1])
        chain.renew()
        self.assertEqual(chain.context.total_step, 1)

    def test_async_yield_pipeline(self):
        chain = self.chain(async_mode=True)
        for middleware in Y, B:
            chain.forward(middleware)
            chain.sync()
        chain.backward()
        chain.sync()
        self.assert_log(chain, [0, 1, 0])
        self.assertEqual(chain.stacked, 0)

    def test_parallel_in_sequential(self):
        done = Gate()
        both = parallel(logs("slow", after=done), logs("fast", then=done))
        chain = self.chain(logs("begin"), both)
        chain.run(1)
        self.assert_log(chain, ["begin", "fast", "slow"])

    def test_serial_in_parallel(self):
        others = Gate(2)
        both = serial(logs("slow", after=others), logs("fast"))
        # The last starts after all that can start at once.
        chain = self.chain(logs("begin", then=others), both, others.open, async_mode=True)
        chain.run(1)
        self.assert_log(chain, ["begin", "slow", "fast"])

    def test_nested_middleware(self):
        def child(context):
            log(context, 3 * context.total_step)
            yield
            log(context, 3 * context.total_step + 2)

        def parent(context):
            back = wrap(child, context)
            log(context, 3 * context.total_step + 1)
            back()

        chain = self.chain(parent)
        chain.context.keep("log")
        chain.run(2)
        self.assert_log(chain, [0, 1, 2, 3, 4, 5])

    def test_use_lock(self):
        fast_started = Gate()
        chain = self.chain(async_mode=True)
        chain.use(logs("slow", after=fast_started), lock=True)
        chain.use(logs("fast"), lock=chain.lock)
        chain.use(fast_started.open)
        chain.run(1)
        self.assertEqual(chain.context["result"], "fast")

    def test_use_custom_lock(self):
        fast_done, lock = Gate(), Lock()
        chain = self.chain(async_mode=True)
        chain.use(logs("slow"), lock)
        chain.use(logs("slowest", after=fast_done), lock=True)
        chain.use(logs("fast", then=fast_done), lock)
        chain.run(1)
        self.assert_log(chain, ["slow", "fast", "slowest"])
        self.assertEqual(chain.context["result"], "slowest")


class Step(ChainTest):
    def test_runs_fronts_then_backs_in_reverse(self):
        chain = self.chain(brackets("a"), serial(brackets("b"), brackets("c")), logs("d"))
        chain.run(5)
        self.assert_log(chain, ["a(", "b(", "c(", "d", ")c", ")b", ")a"])
        self.assertEqual(chain.context.total_step, 4)
        self.assertTrue(chain.finished)

    def test_is_not_cut_short_by_finish(self):
        chain = self.chain(brackets("a"), lambda c: c.total_step == 2 and chain.finish(), logs("b"))
        chain.run()
        self.assertEqual(chain.context.total_step, 2)
        self.assert_log(chain, ["a(", "b", ")a"])

    def test_a_second_run_needs_a_start(self):
        chain = self.chain(A)
        self.assertRaisesRegex(ValueError, "max_step", chain.run, -1)
        chain.run(0)
        self.assert_log(chain, [])
        self.assertRaisesRegex(RuntimeError, "call start", chain.run, 1)
        chain.start()
        chain.run(3)
        self.assertEqual(chain.context.total_step, 2)

    def test_async_runs_three_at_once_and_all_fronts_before_any_back(self):
        fronts, backs = Gate(3), Gate(3)

        def meets(context):
            fronts.meet()
            log(context, 0)
            yield
            log(context, 1)
            backs.meet()

        chain = self.chain(meets, meets, meets, async_mode=True)
        chain.run(1)
        self.assert_log(chain, [0, 0, 0, 1, 1, 1])

    def test_sync_raises_the_first_error_at_once_and_renew_recovers(self):
        started, broke, released = Gate(), Gate(), Gate()
        chain = self.chain(async_mode=True)
        chain.forward(lambda _: (started.open(), released.wait()))
        started.wait()
        chain.forward(serial(broke.wait, fails))
        broke.open()
        self.assertRaises(Broken, chain.sync)
        released.open()
        self.assertRaises(Broken, chain.renew)
        chain.forward(A)
        chain.sync()
        self.assert_log(chain, [0])

    def test_an_error_skips_later_fronts_but_no_stacked_back(self):
        def fails_in_back(_):
            yield
            raise KeyError("a later error")

        for async_mode in False, True:
            failing = serial(brackets("b"), fails, logs("skipped"))
            chain = self.chain(
                brackets("a"), fails_in_back, failing, async_mode=async_mode, pool_size=1
            )
            chain.use(brackets("skipped"), lock=True)
            with self.assertRaises(Broken) as caught:
                chain.run(3)
            notes = caught.exception.__notes__
            self.assertEqual(notes, ["in step 0, front half of middleware 2 (serial)"])
            self.assert_log(chain, ["a(", "b(", ")b", ")a"])
            self.assertFalse(chain.finished)

    def test_mistakes_are_named(self):
        def yields_twice(_):
            yield
            yield

        async def coroutine(_):
            pass

        self.assertRaisesRegex(RuntimeError, "yielded twice", self.chain(yields_twice).run, 1)
        self.assertRaisesRegex(TypeError, "async def", self.chain(coroutine).run, 1)
        self.assertRaisesRegex(KeyError, "no field `x`", self.chain(lambda c: c["x"]).run, 1)
        self.assertRaisesRegex(TypeError, "function of the context", self.chain, None)
        self.assertRaisesRegex(TypeError, "lock must be", self.chain().use, A, threading.Lock())
        self.assertRaisesRegex(ValueError, "pool_size", Chain, pool_size=0)

    def test_ctrl_c_ends_waits_and_runs_the_backs(self):
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(_):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            chain.wait_for("never")

        for async_mode in False, True:
            for middleware in interrupted, parallel(interrupted):
                chain = self.chain(brackets("a"), middleware, async_mode=async_mode, pool_size=1)
                self.assertRaises(KeyboardInterrupt, chain.run)
                self.assert_log(chain, ["a(", ")a"])

    def test_scope_exit_runs_the_stack_and_leaves_no_thread(self):
        threads = threading.active_count()
        with Chain(async_mode=True) as chain:
            chain.forward(brackets("a"))
            chain.sync()
        self.assert_log(chain, ["a(", ")a"])
        self.assertLessEqual(threading.active_count(), threads)
        chain.close()
        self.assertRaisesRegex(CancelledError, "stopped", chain.forward, A)


class Fields(ChainTest):
    def test_renew_restores_defaults_and_keeps_for_ever(self):
        chain = self.chain()
        chain.start(Context({"reset": [10], "kept": 10, "erased": 10}, keep=["kept"]))
        context = chain.context
        context["kept later"] = 1
        context.keep("kept later")
        for step in range(4):
            expected = {"reset": [10], "kept": 10 + step, "erased": 10, "kept later": 1}
            self.assertEqual(context, expected)
            context["reset"].append(11)
            context["kept"] += 1
            context["new"] = 1
            del context["erased"]
            chain.renew()
        self.assertEqual(context.kept, {"kept", "kept later"})

    def test_a_kept_default_is_not_copied(self):
        chain, model = self.chain(), threading.Lock()
        self.assertRaisesRegex(TypeError, "`model`.*keep", chain.start, {"model": model})
        chain.start({"model": model}, keep=["model"])
        chain.run(3)
        self.assertIs(chain.context["model"], model)

    def test_updates_are_atomic(self):
        def count(context):
            for _ in range(20):
                with context.atomic():
                    before = context["count"]
                    time.sleep(0)  # Lets another thread in, if anything does.
                    context["count"] = before + 1

        chain = self.chain(count, count, count, async_mode=True)
        chain.start({"count": 0}, keep=["count"])
        chain.run(4)
        self.assertEqual(chain.context["count"], 240)

    def test_read_converts_what_another_language_has_set(self):
        context = Context({"n": b"-12", "rates": [b"1e-07", b"inf"], "pair": [b"true", b"x"]})
        self.assertEqual(context.read("n", int), -12)
        self.assertEqual(context.read("rates", list[float]), [1e-7, float("inf")])
        self.assertEqual(context.read("pair", tuple[bool, str]), (True, "x"))
        for name, kind, says in [
            ("rates", list[int], "field `rates`: expected a decimal integer"),
            ("n", list[int], "expected a list"),
            ("n", bool, "expected a bool"),
            ("pair", tuple[bool], "expected 1 items"),
        ]:
            self.assertRaisesRegex(ValueError, says, context.read, name, kind)


class Combine(ChainTest):
    def test_a_lock_covers_each_half_in_order_and_is_free_at_the_yield(self):
        def ordered(number):
            def middleware(context):
                for half in number, 7 - number:
                    time.sleep(0.0002 * (7 - half))  # Without the lock, later ones would overtake.
                    log(context, half)
                    if half == number:
                        yield

            return middleware

        chain = self.chain(async_mode=True, pool_size=4)
        chain.context.keep("log")
        for number in range(4):
            chain.use(ordered(number), lock=True)
        chain.run(10)
        self.assert_log(chain, list(range(8)) * 10)

    def test_parallel_runs_backs_at_once_too(self):
        backs = Gate(2)

        def meets(context):
            yield
            backs.meet()
            log(context, "back")

        chain = self.chain(parallel(meets, parallel(), meets), logs("next"))
        chain.run(1)
        self.assert_log(chain, ["next", "back", "back"])

    def test_an_error_in_parallel_ends_the_others_waits_and_runs_their_backs(self):
        chain = self.chain(parallel(lambda _: chain.wait_for("never"), brackets("a"), fails))
        with self.assertRaises(Broken) as caught:
            chain.run(1)
        self.assertEqual(caught.exception.__notes__, ["in step 0, parallel middleware 2"])
        self.assert_log(chain, ["a(", ")a"])

    def test_a_parents_error_does_not_skip_its_childs_back(self):
        chain = self.chain(lambda context: (wrap(brackets("child"), context), fails(context)))
        self.assertRaises(Broken, chain.run, 1)
        self.assert_log(chain, ["child(", ")child"])

    def test_wrappers_decorate_every_middleware_and_later_ones_are_outermost(self):
        chain = self.chain(logs("before"))
        chain.use_wrapper(lambda inner: serial(brackets("1"), inner))
        chain.use_wrapper(lambda inner: serial(brackets("2"), inner))
        chain.use(logs("after"))
        chain.run(1)
        self.assert_log(chain, ["2(", "1(", "before", "2(", "1(", "after", ")1", ")2", ")1", ")2"])
