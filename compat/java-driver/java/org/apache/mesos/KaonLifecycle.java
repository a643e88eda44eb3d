package org.apache.mesos;

import java.util.logging.Level;
import java.util.logging.Logger;
import org.apache.mesos.Protos.Status;

/** A driver's status, its thread, and the stream from which that thread reads events. */
final class KaonLifecycle {
    static final Logger LOG = Logger.getLogger("kaon");

    private Status status = Status.DRIVER_NOT_STARTED;
    private KaonConnection stream;

    /** As under libmesos, an exception from the framework's own code aborts the driver. */
    synchronized Status start(Runnable readEvents) {
        if (status == Status.DRIVER_NOT_STARTED) {
            status = Status.DRIVER_RUNNING;
            Thread thread = new Thread(readEvents, "kaon-driver");
            thread.setUncaughtExceptionHandler((ended, error) -> {
                LOG.log(Level.SEVERE, "the driver is aborted", error);
                end(Status.DRIVER_ABORTED);
            });
            thread.setDaemon(true);
            thread.start();
        }
        return status;
    }

    synchronized Status status() {
        return status;
    }

    boolean isRunning() {
        return status() == Status.DRIVER_RUNNING;
    }

    /** Only the first end counts. */
    synchronized Status end(Status ending) {
        if (status == Status.DRIVER_RUNNING) {
            status = ending;
            closeStream();
            notifyAll();
        }
        return status;
    }

    synchronized Status join() {
        while (status == Status.DRIVER_RUNNING && pause(0)) {
            // A wait may end for no reason.
        }
        return status;
    }

    /** Waits until the driver ends, or for that long unless it is 0. Returns false if the thread is interrupted. */
    synchronized boolean pause(long millis) {
        try {
            if (status == Status.DRIVER_RUNNING) {
                wait(millis);
            }
            return true;
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
            return false;
        }
    }

    /** Returns the stream, which the driver's end then closes. */
    synchronized KaonConnection watch(KaonConnection next) {
        stream = next;
        if (status != Status.DRIVER_RUNNING) {
            closeStream();
        }
        return next;
    }

    synchronized void closeStream() {
        if (stream != null) {
            stream.close();
        }
    }
}
