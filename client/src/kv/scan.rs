//! Prefix scans: the builder, and the stream of all items.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use ringkeep_proto::v1;

use crate::{Client, Error, IntoBytes, Item, Page, Record, Result};

/// A scan of the keys with a prefix. See [`Client::scan`].
#[derive(Clone, Debug)]
#[must_use = "a scan does nothing until it is awaited, or its items are read"]
pub struct Scan<'a> {
    client: &'a Client,
    request: v1::ScanRequest,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(client: &'a Client, prefix: Bytes) -> Self {
        let namespace = client.wire_namespace();
        Self { client, request: v1::ScanRequest { namespace, prefix, ..Default::default() } }
    }

    /// The most items in a page: 1,000 unless set or if 0, and at most 10,000. A page also ends at
    /// 16 MiB.
    pub fn page_size(mut self, items: u32) -> Self {
        self.request.limit = items;
        self
    }

    /// Continues from a [`Page::next_page_token`]. A token is valid with any client of the same
    /// cluster, for the same namespace and prefix.
    pub fn page_token(mut self, token: impl IntoBytes) -> Self {
        self.request.page_token = token.into_bytes();
        self
    }

    /// Returns keys, versions and TTLs, with empty values.
    pub fn omit_values(mut self) -> Self {
        self.request.omit_values = true;
        self
    }

    /// Lets any replica answer, as [`Get::local`](crate::Get::local) does.
    pub fn local(mut self) -> Self {
        self.request.set_consistency(v1::Consistency::Local);
        self
    }

    /// All the items, fetched a page at a time as they are read. Each page has its own timeout.
    pub fn items(self) -> Items {
        let first = Some((self.client.clone(), self.request));
        let pages = stream::try_unfold(first, |next| async move {
            let Some((client, request)) = next else { return Ok::<_, Error>(None) };
            let page = Scan { client: &client, request: request.clone() }.await?;
            let next = (page.next_page_token)
                .map(|page_token| (client, v1::ScanRequest { page_token, ..request }));
            Ok(Some((stream::iter(page.items).map(Ok), next)))
        });
        Items(pages.try_flatten().fuse().boxed())
    }
}

impl<'a> IntoFuture for Scan<'a> {
    type Output = Result<Page>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let page = self.client.wire.forward_scan(self.request).await?;
            let items = page.items.into_iter().map(|item| Item {
                key: item.key,
                record: Record::from_wire(item.record.unwrap_or_default()),
            });
            let next_page_token = Some(page.next_page_token).filter(|token| !token.is_empty());
            Ok(Page { items: items.collect(), next_page_token })
        })
    }
}

/// Every item of a scan, in byte order. It is also a [`Stream`], and ends after an error.
#[must_use = "a scan does nothing until its items are read"]
pub struct Items(BoxStream<'static, Result<Item>>);

impl Items {
    /// The next item, or `None` after the last. Cancelling it loses no item.
    pub async fn try_next(&mut self) -> Result<Option<Item>> {
        self.0.try_next().await
    }

    /// Reads all remaining items into memory.
    pub async fn into_vec(self) -> Result<Vec<Item>> {
        self.0.try_collect().await
    }
}

impl Stream for Items {
    type Item = Result<Item>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl fmt::Debug for Items {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Items").finish_non_exhaustive()
    }
}
