package org.apache.mesos;

import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import org.apache.mesos.Protos.Credential;
import org.apache.mesos.Protos.FrameworkID;
import org.apache.mesos.Protos.FrameworkInfo;

/** Keeps a scheduler subscribed to whichever master leads, and carries its calls there. */
final class KaonSubscription {
    /** What it tells its driver, on the driver's thread. */
    interface Listener {
        void onEvent(KaonMessage event) throws IOException;

        void onDisconnected();
    }

    /** The master has refused what it would always refuse. */
    static final class Refusal extends Exception {
        private static final long serialVersionUID = 1;

        Refusal(String message) {
            super(message);
        }
    }

    private static final String PATH = "/api/v1/scheduler";
    private static final int DEFAULT_PORT = 5050;
    private static final int SUBSCRIBE = 1;
    /** Three heartbeats. */
    private static final int SILENCE_MILLIS = 45_000;
    private static final long FIRST_PAUSE_MILLIS = 50;
    private static final long LONGEST_PAUSE_MILLIS = 2_000;
    /** A firewall may have dropped a connection that was idle for longer. */
    private static final long IDLE_NANOS = TimeUnit.SECONDS.toNanos(10);

    private final KaonLifecycle lifecycle;
    private final FrameworkInfo framework;
    private final String authorization;
    private volatile FrameworkID id;
    private volatile String refusal;
    /** These are guarded by this object. The first two are set while it is subscribed. */
    private URI leader;
    private String streamId;
    private KaonConnection calls;
    private long lastCallNanos;

    KaonSubscription(KaonLifecycle lifecycle, FrameworkInfo framework, Credential credential) {
        this.lifecycle = lifecycle;
        this.framework = framework;
        this.id = framework.getId().getValue().isEmpty() ? null : framework.getId();
        // A secret from a file may end with a line break. The master ignores the name.
        String pair = credential == null ? null : "kaon:" + credential.getSecret().trim();
        this.authorization = pair == null ? "" : "Authorization: Basic "
            + Base64.getEncoder().encodeToString(pair.getBytes(StandardCharsets.UTF_8)) + "\r\n";
    }

    void setId(FrameworkID id) {
        this.id = id;
    }

    /** Tries the masters in turn, and those that they redirect to, until the driver ends. */
    void run(String addresses, Listener listener) throws Refusal {
        List<URI> masters = new ArrayList<>();
        for (String address : addresses.split(",")) {
            masters.add(urlOf(address));
        }
        long pause = FIRST_PAUSE_MILLIS;
        for (int next = 0; lifecycle.isRunning(); ) {
            URI master = masters.get(next++ % masters.size());
            try (KaonConnection stream = lifecycle.watch(new KaonConnection(master, SILENCE_MILLIS))) {
                KaonConnection.Reply reply = stream.post(authorization, subscribeCall());
                if (reply.status == 307 && reply.headers.containsKey("Location")) {
                    URI target = urlOf(reply.headers.get("Location"));
                    if (!masters.contains(target)) {
                        masters.add(target);
                    }
                    next = masters.indexOf(target);
                } else if (reply.status == 200) {
                    pause = FIRST_PAUSE_MILLIS;
                    readEvents(master, reply.headers.get("Mesos-Stream-Id"), stream, listener);
                } else if (reply.status >= 500 || reply.status == 429) {
                    throw new IOException(reply.toString());
                } else {
                    throw new Refusal("the master at " + master.getAuthority() + " refused the framework: " + reply);
                }
            } catch (IOException error) {
                if (lifecycle.isRunning() && refusal == null) {
                    KaonLifecycle.LOG.warning("is not subscribed at " + master.getAuthority() + ": " + error);
                }
            }
            if (refusal != null) {
                throw new Refusal(refusal);
            }
            lifecycle.pause(ThreadLocalRandom.current().nextLong(pause / 2, pause));
            pause = Math.min(2 * pause, LONGEST_PAUSE_MILLIS);
            next %= masters.size();
        }
    }

    /**
     * Makes a call whose body, if it has one, is in that field. While there is no subscription, the call is dropped. One
     * that fails ends the subscription, so the next one can make up for it.
     */
    synchronized void send(int type, int field, KaonMessage body) {
        FrameworkID known = id;
        if (leader == null || known == null) {
            return;
        }
        KaonMessage call = new KaonMessage().add(1, known.toByteArray()).add(2, type);
        if (body != null) {
            call.add(field, body);
        }
        if (calls == null || System.nanoTime() - lastCallNanos > IDLE_NANOS) {
            closeCalls();
            calls = new KaonConnection(leader, SILENCE_MILLIS);
        }
        try {
            KaonConnection.Reply reply = calls.post(authorization + "Mesos-Stream-Id: " + streamId + "\r\n", call);
            lastCallNanos = System.nanoTime();
            if (reply.status == 413 || reply.status == 501) {
                refusal = "the master refused a call: " + reply;
            }
            if (reply.status != 202) {
                throw new IOException(reply.toString());
            }
        } catch (IOException error) {
            KaonLifecycle.LOG.warning("a call to " + leader.getAuthority() + " has failed: " + error);
            setLeader(null, null);
            lifecycle.closeStream();
        }
    }

    private KaonMessage subscribeCall() {
        KaonMessage call = new KaonMessage().add(2, SUBSCRIBE);
        KaonMessage idInInfo = new KaonMessage();
        if (id != null) {
            call.add(1, id.toByteArray());
            idInInfo.add(3, id.toByteArray());
        }
        return call.add(3, new KaonMessage().add(1, idInInfo.mergeInto(framework.toByteArray())));
    }

    private void readEvents(URI master, String stream, KaonConnection events, Listener listener) throws IOException {
        setLeader(master, stream);
        try {
            for (KaonMessage event = events.nextEvent(); lifecycle.isRunning(); event = events.nextEvent()) {
                listener.onEvent(event);
            }
        } catch (IOException error) {
            setLeader(null, null);
            if (lifecycle.isRunning()) {
                listener.onDisconnected();
            }
            throw error;
        } finally {
            setLeader(null, null);
        }
    }

    private synchronized void setLeader(URI master, String stream) {
        closeCalls();
        leader = master;
        streamId = stream;
    }

    private void closeCalls() {
        if (calls != null) {
            calls.close();
            calls = null;
        }
    }

    /** Takes HOST, HOST:PORT, or a URL with or without its scheme. */
    private static URI urlOf(String address) throws Refusal {
        String rest = address.trim().replaceFirst("^(http:)?//|^master@", "");
        try {
            URI url = new URI("http://" + rest).parseServerAuthority();
            if (url.getHost() != null && url.getPort() <= 0xffff && !rest.contains("://")) {
                return new URI("http", null, url.getHost(), url.getPort() < 0 ? DEFAULT_PORT : url.getPort(), PATH, null, null);
            }
        } catch (URISyntaxException ignored) {
            // It gets the same error as any other.
        }
        throw new Refusal(address + " is not the address of a kaon master; give its --mesos, as HOST:PORT[,HOST:PORT]");
    }
}
