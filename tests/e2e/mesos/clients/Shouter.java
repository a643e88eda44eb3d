import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.mesos.Executor;
import org.apache.mesos.ExecutorDriver;
import org.apache.mesos.MesosExecutorDriver;
import org.apache.mesos.MesosSchedulerDriver;
import org.apache.mesos.Protos.*;
import org.apache.mesos.Scheduler;
import org.apache.mesos.SchedulerDriver;

/** A framework for libmesos, and with no arguments its executor, which shouts back. The scheduler logs what it hears. */
public class Shouter {
    static final ExecutorID SHOUTER = ExecutorID.newBuilder().setValue("shouter").build();

    public static void main(String[] args) {
        if (args.length == 0) {
            System.exit(new MesosExecutorDriver(new Echo()).run() == Status.DRIVER_STOPPED ? 0 : 1);
        }
        FrameworkInfo info = FrameworkInfo.newBuilder().setUser("").setName("java").build();
        Credential token = Credential.newBuilder().setPrincipal("anyone").setSecret(System.getenv("MESOS_SECRET")).build();
        boolean isImplicit = args[1].equals("implicit");
        System.err.println(new MesosSchedulerDriver(new Prompter(isImplicit), info, args[0], isImplicit, token).run());
    }

    static TaskID id(String name) {
        return TaskID.newBuilder().setValue(name).build();
    }

    static class Prompter implements Scheduler {
        final boolean isImplicit;
        Offer first;
        boolean isBack;

        Prompter(boolean isImplicit) {
            this.isImplicit = isImplicit;
        }

        TaskInfo.Builder task(String name) {
            Value.Scalar amount = Value.Scalar.newBuilder().setValue(0.25).build();
            Resource cpus = Resource.newBuilder().setName("cpus").setType(Value.Type.SCALAR).setScalar(amount).build();
            return TaskInfo.newBuilder().setName(name).setTaskId(id(name)).setSlaveId(first.getSlaveId()).addResources(cpus);
        }

        public void resourceOffers(SchedulerDriver driver, List<Offer> offers) {
            if (first != null) {
                System.err.println(isBack ? "holds a new offer" : "holds an offer");
                return;
            }
            first = offers.get(0);
            String java = "exec java -XX:TieredStopAtLevel=1 -cp " + System.getProperty("java.class.path") + " Shouter";
            ExecutorInfo executor =
                ExecutorInfo.newBuilder().setExecutorId(SHOUTER).setCommand(CommandInfo.newBuilder().setValue(java)).build();
            List<TaskInfo> tasks = List.of(task("stay").setExecutor(executor).build(), task("short").setExecutor(executor).build());
            driver.launchTasks(List.of(first.getId()), tasks, Filters.newBuilder().setRefuseSeconds(0).build());
        }

        public void statusUpdate(SchedulerDriver driver, TaskStatus status) {
            System.err.println(status.getTaskId().getValue() + " " + status.getState());
            if (!isImplicit) {
                driver.acknowledgeStatusUpdate(status);
            }
            if (status.getState() == TaskState.TASK_FINISHED && !isBack) {
                driver.sendFrameworkMessage(SHOUTER, first.getSlaveId(), "hello ".repeat(100_000).getBytes(StandardCharsets.UTF_8));
            }
        }

        public void frameworkMessage(SchedulerDriver driver, ExecutorID executor, SlaveID agent, byte[] data) {
            System.err.println("message " + new String(data, 0, 6, StandardCharsets.UTF_8) + data.length);
        }

        /** No master hears these calls. */
        public void disconnected(SchedulerDriver driver) {
            System.err.println("disconnected");
            driver.killTask(id("stay"));
            TaskInfo late = task("late").setCommand(CommandInfo.newBuilder().setValue("true")).build();
            driver.launchTasks(List.of(first.getId()), List.of(late));
        }

        public void offerRescinded(SchedulerDriver driver, OfferID offer) {
            System.err.println(isBack ? "a new offer is rescinded" : "an offer is rescinded");
        }

        public void slaveLost(SchedulerDriver driver, SlaveID agent) {
            System.err.println("lost its agent " + agent.equals(first.getSlaveId()));
            driver.stop();
        }

        public void registered(SchedulerDriver driver, FrameworkID id, MasterInfo master) {
            System.err.println("registered at " + master.getPort());
        }

        public void reregistered(SchedulerDriver driver, MasterInfo master) {
            System.err.println("is back");
            isBack = true;
        }

        public void executorLost(SchedulerDriver driver, ExecutorID executor, SlaveID agent, int status) {
            System.err.println(executor.getValue() + " ended with " + status);
        }

        public void error(SchedulerDriver driver, String message) {
            System.err.println("error: " + message);
        }
    }

    /** It ends with the task that stays. */
    static class Echo implements Executor {
        static void update(ExecutorDriver driver, TaskID task, TaskState state) {
            driver.sendStatusUpdate(TaskStatus.newBuilder().setTaskId(task).setState(state).build());
        }

        public void launchTask(ExecutorDriver driver, TaskInfo task) {
            update(driver, task.getTaskId(), TaskState.TASK_RUNNING);
            if (task.getName().equals("short")) {
                update(driver, task.getTaskId(), TaskState.TASK_FINISHED);
            }
        }

        public void killTask(ExecutorDriver driver, TaskID task) {
            update(driver, task, TaskState.TASK_KILLED);
            driver.stop();
        }

        public void frameworkMessage(ExecutorDriver driver, byte[] data) {
            driver.sendFrameworkMessage(new String(data, StandardCharsets.UTF_8).toUpperCase().getBytes(StandardCharsets.UTF_8));
        }

        public void registered(ExecutorDriver driver, ExecutorInfo executor, FrameworkInfo framework, SlaveInfo agent) {
            if (!executor.getExecutorId().equals(SHOUTER) || !framework.getName().equals("java") || !agent.hasId()) {
                throw new IllegalStateException("it was told of another executor");
            }
        }

        public void reregistered(ExecutorDriver driver, SlaveInfo agent) {}

        public void disconnected(ExecutorDriver driver) {}

        public void shutdown(ExecutorDriver driver) {}

        public void error(ExecutorDriver driver, String message) {}
    }
}
