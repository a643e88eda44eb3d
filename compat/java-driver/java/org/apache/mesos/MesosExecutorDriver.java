package org.apache.mesos;

import java.io.IOException;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.Objects;
import java.util.concurrent.ThreadLocalRandom;
import org.apache.mesos.Protos.ExecutorInfo;
import org.apache.mesos.Protos.FrameworkInfo;
import org.apache.mesos.Protos.SlaveInfo;
import org.apache.mesos.Protos.Status;
import org.apache.mesos.Protos.TaskID;
import org.apache.mesos.Protos.TaskInfo;
import org.apache.mesos.Protos.TaskStatus;

/**
 * Mesos's v0 executor driver, over the v1 API. It never subscribes again: its connections outlast a reload of the agent,
 * and it ends with the agent otherwise.
 */
public class MesosExecutorDriver implements ExecutorDriver {
    /** The calls' types. Each has its body in the field that is 3 higher. */
    private static final int SUBSCRIBE_CALL = 1;
    private static final int UPDATE_CALL = 2;
    private static final int MESSAGE_CALL = 3;

    private static final int SUBSCRIBED = 1;
    private static final int LAUNCH = 2;
    private static final int KILL = 3;
    private static final int MESSAGE = 5;
    private static final int SHUTDOWN = 7;

    private static final long BUSY_PAUSE_MILLIS = 100;

    private final Executor executor;
    private final KaonLifecycle lifecycle = new KaonLifecycle();
    private final URI agent = URI.create("http://" + variable("MESOS_AGENT_ENDPOINT") + "/api/v1/executor");
    private final KaonConnection calls = new KaonConnection(agent, 0);

    public MesosExecutorDriver(Executor executor) {
        this.executor = Objects.requireNonNull(executor);
    }

    @Override
    public Status start() {
        return lifecycle.start(this::readEvents);
    }

    @Override
    public Status stop() {
        return lifecycle.end(Status.DRIVER_STOPPED);
    }

    @Override
    public Status abort() {
        return lifecycle.end(Status.DRIVER_ABORTED);
    }

    @Override
    public Status join() {
        return lifecycle.join();
    }

    @Override
    public Status run() {
        start();
        return join();
    }

    /** The agent has the update once this returns. */
    @Override
    public Status sendStatusUpdate(TaskStatus status) {
        byte[] uuid = new byte[16];
        ThreadLocalRandom.current().nextBytes(uuid);
        byte[] withUuid = new KaonMessage().add(11, uuid).mergeInto(status.toByteArray());
        return send(UPDATE_CALL, new KaonMessage().add(1, withUuid));
    }

    @Override
    public Status sendFrameworkMessage(byte[] data) {
        return send(MESSAGE_CALL, new KaonMessage().add(2, data));
    }

    private void readEvents() {
        try (KaonConnection stream = lifecycle.watch(new KaonConnection(agent, 0))) {
            KaonConnection.Reply reply = stream.post("", call(SUBSCRIBE_CALL, new KaonMessage()));
            if (reply.status != 200) {
                fail("the agent refused the executor: " + reply);
            }
            for (KaonMessage event = stream.nextEvent(); lifecycle.isRunning(); event = stream.nextEvent()) {
                onEvent(event);
            }
        } catch (IOException error) {
            if (lifecycle.isRunning()) {
                KaonLifecycle.LOG.warning("has lost its agent: " + error);
                executor.shutdown(this);
                abort();
            }
        }
    }

    private void onEvent(KaonMessage event) throws IOException {
        switch ((int) event.number(1)) {
            case SUBSCRIBED:
                KaonMessage body = event.message(2);
                FrameworkInfo framework = FrameworkInfo.parseFrom(body.bytes(2));
                executor.registered(this, ExecutorInfo.parseFrom(body.bytes(1)), framework, SlaveInfo.parseFrom(body.bytes(3)));
                break;
            case LAUNCH:
                executor.launchTask(this, TaskInfo.parseFrom(event.message(4).bytes(1)));
                break;
            case KILL:
                executor.killTask(this, TaskID.parseFrom(event.message(5).bytes(1)));
                break;
            case MESSAGE:
                executor.frameworkMessage(this, event.message(6).bytes(1));
                break;
            case SHUTDOWN:
                // Its other threads may still send updates, until it stops the driver or its grace period ends.
                executor.shutdown(this);
                break;
            default:
                break;
        }
    }

    private Status send(int type, KaonMessage body) {
        try {
            synchronized (calls) {
                while (lifecycle.isRunning()) {
                    KaonConnection.Reply reply = calls.post("", call(type, body));
                    if (reply.status == 202) {
                        break;
                    }
                    // The agent holds only so many updates.
                    if (reply.status != 503 || !lifecycle.pause(BUSY_PAUSE_MILLIS)) {
                        throw new IOException(reply.toString());
                    }
                }
            }
        } catch (IOException error) {
            fail("a call to the agent has failed: " + error);
        }
        return lifecycle.status();
    }

    private void fail(String message) {
        abort();
        executor.error(this, message);
    }

    private static KaonMessage call(int type, KaonMessage body) {
        KaonMessage call = new KaonMessage().add(1, id("MESOS_EXECUTOR_ID")).add(2, id("MESOS_FRAMEWORK_ID"));
        return call.add(3, type).add(type + 3, body);
    }

    private static KaonMessage id(String variable) {
        return new KaonMessage().add(1, variable(variable).getBytes(StandardCharsets.UTF_8));
    }

    private static String variable(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set; only an agent can start an executor");
    }
}
