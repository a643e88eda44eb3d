//! What an operator can do about each of etcd's errors.

use kaon_etcd::EtcdError;

pub(super) fn hint(error: &EtcdError) -> &'static str {
    // A member that accepts connections and then closes them most likely expects other TLS settings.
    const TLS_WORDS: [&str; 7] = ["ertificate", "alert", "closed", "reset", "pipe", "frame", "corrupt"];
    match error {
        EtcdError::Unreachable { cause, .. } if TLS_WORDS.iter().any(|word| cause.contains(word)) => {
            "check whether etcd wants http or https, and --etcd-cacert, --etcd-cert and --etcd-key"
        }
        EtcdError::Unreachable { .. } => {
            "see that more than half of etcd's members run, and that --etcd names them"
        }
        EtcdError::Full => {
            "raise etcd's --quota-backend-bytes, or run `etcdctl compact` and `etcdctl defrag`, and then `etcdctl alarm disarm`"
        }
        EtcdError::Refused(why) if why.contains("too many operations") || why.contains("too large") => {
            "give etcd at least its default --max-txn-ops and --max-request-bytes"
        }
        EtcdError::Refused(why) if ["auth", "permission", "user"].iter().any(|word| why.contains(word)) => {
            "give --etcd-user and --etcd-password-file, of a user who may read and write under --etcd-prefix"
        }
        EtcdError::Refused(_) => "check --etcd and --etcd-prefix, and see etcd's log",
    }
}
