package org.apache.mesos;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.mesos.Protos.Credential;
import org.apache.mesos.Protos.ExecutorID;
import org.apache.mesos.Protos.Filters;
import org.apache.mesos.Protos.FrameworkID;
import org.apache.mesos.Protos.FrameworkInfo;
import org.apache.mesos.Protos.MasterInfo;
import org.apache.mesos.Protos.Offer;
import org.apache.mesos.Protos.OfferID;
import org.apache.mesos.Protos.Request;
import org.apache.mesos.Protos.SlaveID;
import org.apache.mesos.Protos.Status;
import org.apache.mesos.Protos.TaskID;
import org.apache.mesos.Protos.TaskInfo;
import org.apache.mesos.Protos.TaskStatus;

/**
 * Mesos's v0 scheduler driver, over the v1 API.
 *
 * <p>A call may be lost with a master, and some frameworks, such as Spark, never ask what became of their tasks. So
 * after each new subscription, the driver reconciles the tasks that have not ended, and repeats their kills.
 */
public class MesosSchedulerDriver implements SchedulerDriver {
    /** The calls, each with its type and the field of its body. */
    private enum Call {
        TEARDOWN(2, 0), ACCEPT(3, 4), REVIVE(5, 0), KILL(6, 6), ACKNOWLEDGE(8, 8), RECONCILE(9, 9), MESSAGE(10, 10),
        SUPPRESS(12, 0);

        final int type;
        final int field;

        Call(int type, int field) {
            this.type = type;
            this.field = field;
        }
    }

    private static final int LAUNCH_OPERATION = 1;
    /** By name, since an old jar lacks some. */
    private static final List<String> LIVE_STATES =
        Arrays.asList("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_UNREACHABLE");

    private final Scheduler scheduler;
    private final String master;
    private final boolean acknowledgesImplicitly;
    private final KaonLifecycle lifecycle = new KaonLifecycle();
    private final KaonSubscription subscription;
    private final Set<OfferID> openOffers = ConcurrentHashMap.newKeySet();
    private final Map<TaskID, SlaveID> liveTasks = new ConcurrentHashMap<>();
    private final Set<TaskID> killedTasks = ConcurrentHashMap.newKeySet();
    private volatile boolean isSuppressed;

    public MesosSchedulerDriver(Scheduler scheduler, FrameworkInfo framework, String master) {
        this(scheduler, framework, master, true, null);
    }

    public MesosSchedulerDriver(Scheduler scheduler, FrameworkInfo framework, String master, Credential credential) {
        this(scheduler, framework, master, true, credential);
    }

    public MesosSchedulerDriver(Scheduler scheduler, FrameworkInfo framework, String master, boolean isImplicit) {
        this(scheduler, framework, master, isImplicit, null);
    }

    public MesosSchedulerDriver(
        Scheduler scheduler, FrameworkInfo framework, String master, boolean isImplicit, Credential credential) {
        this.scheduler = Objects.requireNonNull(scheduler);
        this.master = Objects.requireNonNull(master);
        this.acknowledgesImplicitly = isImplicit;
        this.subscription = new KaonSubscription(lifecycle, framework, credential);
    }

    @Override
    public Status start() {
        return lifecycle.start(() -> {
            try {
                subscription.run(master, new Events());
            } catch (KaonSubscription.Refusal refusal) {
                fail(refusal.getMessage());
            }
        });
    }

    @Override
    public Status stop(boolean failover) {
        // The stream's end, which follows a teardown, must find the driver stopped.
        synchronized (subscription) {
            if (!failover) {
                send(Call.TEARDOWN, null);
            }
            return lifecycle.end(Status.DRIVER_STOPPED);
        }
    }

    @Override
    public Status stop() {
        return stop(false);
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

    /** The master would ignore it. */
    @Override
    public Status requestResources(Collection<Request> requests) {
        return lifecycle.status();
    }

    @Override
    public Status launchTasks(Collection<OfferID> offers, Collection<TaskInfo> tasks, Filters filters) {
        KaonMessage launch = new KaonMessage();
        for (TaskInfo task : tasks) {
            launch.add(1, task.toByteArray());
        }
        KaonMessage operation = new KaonMessage().add(1, LAUNCH_OPERATION).add(2, launch);
        return accept(offers, new KaonMessage().add(2, operation), tasks, filters);
    }

    @Override
    public Status launchTasks(Collection<OfferID> offers, Collection<TaskInfo> tasks) {
        return launchTasks(offers, tasks, Filters.getDefaultInstance());
    }

    @Override
    @Deprecated
    public Status launchTasks(OfferID offer, Collection<TaskInfo> tasks, Filters filters) {
        return launchTasks(Collections.singleton(offer), tasks, filters);
    }

    @Override
    @Deprecated
    public Status launchTasks(OfferID offer, Collection<TaskInfo> tasks) {
        return launchTasks(Collections.singleton(offer), tasks);
    }

    @Override
    public Status acceptOffers(Collection<OfferID> offers, Collection<Offer.Operation> operations, Filters filters) {
        KaonMessage accept = new KaonMessage();
        List<TaskInfo> tasks = new ArrayList<>();
        for (Offer.Operation operation : operations) {
            accept.add(2, operation.toByteArray());
            tasks.addAll(operation.getLaunch().getTaskInfosList());
        }
        return accept(offers, accept, tasks, filters);
    }

    @Override
    public Status declineOffer(OfferID offer, Filters filters) {
        return accept(Collections.singleton(offer), new KaonMessage(), Collections.emptyList(), filters);
    }

    @Override
    public Status declineOffer(OfferID offer) {
        return declineOffer(offer, Filters.getDefaultInstance());
    }

    @Override
    public Status killTask(TaskID task) {
        killedTasks.add(task);
        // The answer for a task that the master doesn't know has only the agent that it is given here.
        KaonMessage body = new KaonMessage().add(1, task.toByteArray());
        SlaveID agent = liveTasks.get(task);
        return send(Call.KILL, agent == null ? body : body.add(2, agent.toByteArray()));
    }

    @Override
    public Status reviveOffers() {
        isSuppressed = false;
        return send(Call.REVIVE, null);
    }

    @Override
    public Status suppressOffers() {
        isSuppressed = true;
        return send(Call.SUPPRESS, null);
    }

    @Override
    public Status acknowledgeStatusUpdate(TaskStatus status) {
        if (!status.hasUuid()) {
            return lifecycle.status();
        }
        try {
            KaonMessage fields = KaonMessage.parse(status.toByteArray());
            KaonMessage body = new KaonMessage().add(1, fields.bytes(5)).add(2, fields.bytes(1));
            return send(Call.ACKNOWLEDGE, body.add(3, fields.bytes(11)));
        } catch (IOException error) {
            throw new IllegalStateException("protobuf has written that status", error);
        }
    }

    @Override
    public Status sendFrameworkMessage(ExecutorID executor, SlaveID agent, byte[] data) {
        return send(Call.MESSAGE, new KaonMessage().add(1, agent.toByteArray()).add(2, executor.toByteArray()).add(3, data));
    }

    @Override
    public Status reconcileTasks(Collection<TaskStatus> statuses) {
        KaonMessage body = new KaonMessage();
        for (TaskStatus status : statuses) {
            KaonMessage task = new KaonMessage().add(1, status.getTaskId().toByteArray());
            body.add(1, status.hasSlaveId() ? task.add(2, status.getSlaveId().toByteArray()) : task);
        }
        return send(Call.RECONCILE, body);
    }

    private Status accept(Collection<OfferID> offers, KaonMessage body, Collection<TaskInfo> tasks, Filters filters) {
        for (OfferID offer : offers) {
            openOffers.remove(offer);
            body.add(1, offer.toByteArray());
        }
        // A reconciliation between these two steps would call the tasks lost.
        synchronized (subscription) {
            for (TaskInfo task : tasks) {
                liveTasks.put(task.getTaskId(), task.getSlaveId());
            }
            return send(Call.ACCEPT, body.add(3, filters.toByteArray()));
        }
    }

    private Status send(Call call, KaonMessage body) {
        if (lifecycle.isRunning()) {
            subscription.send(call.type, call.field, body);
        }
        return lifecycle.status();
    }

    private void fail(String message) {
        try {
            scheduler.error(this, message);
        } finally {
            abort();
        }
    }

    /** Turns the master's events into the scheduler's callbacks. */
    private final class Events implements KaonSubscription.Listener {
        private static final int SUBSCRIBED = 1;
        private static final int OFFERS = 2;
        private static final int RESCIND = 3;
        private static final int UPDATE = 4;
        private static final int MESSAGE = 5;
        private static final int FAILURE = 6;
        private static final int ERROR = 7;

        private final SchedulerDriver driver = MesosSchedulerDriver.this;
        private boolean hasRegistered;

        @Override
        public void onEvent(KaonMessage event) throws IOException {
            int type = (int) event.number(1);
            // Each of these has its body in the field after its type's number.
            KaonMessage body = event.message(type + 1);
            switch (type) {
                case SUBSCRIBED:
                    onSubscribed(FrameworkID.parseFrom(body.bytes(1)), MasterInfo.parseFrom(body.bytes(3)));
                    break;
                case OFFERS:
                    onOffers(body.list(1));
                    break;
                case RESCIND:
                    rescind(OfferID.parseFrom(body.bytes(1)));
                    break;
                case UPDATE:
                    onUpdate(TaskStatus.parseFrom(body.bytes(1)));
                    break;
                case MESSAGE:
                    SlaveID agent = SlaveID.parseFrom(body.bytes(1));
                    scheduler.frameworkMessage(driver, ExecutorID.parseFrom(body.bytes(2)), agent, body.bytes(3));
                    break;
                case FAILURE:
                    onFailure(SlaveID.parseFrom(body.bytes(1)), body);
                    break;
                case ERROR:
                    fail(new String(body.bytes(1), StandardCharsets.UTF_8));
                    break;
                default:
                    break;
            }
        }

        /** No offer outlasts its subscription. */
        @Override
        public void onDisconnected() {
            for (OfferID offer : openOffers) {
                rescind(offer);
            }
            scheduler.disconnected(driver);
        }

        private void onSubscribed(FrameworkID id, MasterInfo leader) {
            subscription.setId(id);
            makeUpForLostCalls();
            if (hasRegistered) {
                scheduler.reregistered(driver, leader);
            } else {
                hasRegistered = true;
                scheduler.registered(driver, id, leader);
            }
        }

        private void makeUpForLostCalls() {
            synchronized (subscription) {
                if (isSuppressed) {
                    send(Call.SUPPRESS, null);
                }
                for (TaskID task : killedTasks) {
                    killTask(task);
                }
                KaonMessage tasks = new KaonMessage();
                liveTasks.forEach((task, agent) -> {
                    if (!killedTasks.contains(task)) {
                        tasks.add(1, new KaonMessage().add(1, task.toByteArray()).add(2, agent.toByteArray()));
                    }
                });
                // With no task, it would ask about all.
                if (!tasks.list(1).isEmpty()) {
                    send(Call.RECONCILE, tasks);
                }
            }
        }

        private void onOffers(List<byte[]> encoded) throws IOException {
            List<Offer> offers = new ArrayList<>();
            for (byte[] bytes : encoded) {
                Offer offer = Offer.parseFrom(bytes);
                openOffers.add(offer.getId());
                offers.add(offer);
            }
            scheduler.resourceOffers(driver, offers);
        }

        private void rescind(OfferID offer) {
            openOffers.remove(offer);
            scheduler.offerRescinded(driver, offer);
        }

        private void onUpdate(TaskStatus status) {
            if (!LIVE_STATES.contains(status.getState().name())) {
                liveTasks.remove(status.getTaskId());
                killedTasks.remove(status.getTaskId());
            } else if (status.hasSlaveId()) {
                liveTasks.put(status.getTaskId(), status.getSlaveId());
            }
            scheduler.statusUpdate(driver, status);
            if (acknowledgesImplicitly) {
                acknowledgeStatusUpdate(status);
            }
        }

        private void onFailure(SlaveID agent, KaonMessage body) throws IOException {
            if (body.list(2).isEmpty()) {
                scheduler.slaveLost(driver, agent);
            } else {
                scheduler.executorLost(driver, ExecutorID.parseFrom(body.bytes(2)), agent, (int) body.number(3));
            }
        }
    }
}
